from .barcodes import read_barcodes as read_barcodes
from .cells import read_cells as read_cells, write_cells as write_cells
from .images.finding import Study as Study, find_images as find_images
from .panels import read_panel as read_panel, write_panel as write_panel
from .tables import read_table as read_table, write_table as write_table
