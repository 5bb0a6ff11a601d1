from .dots import dot_rows as dot_rows
from .heatmaps import heatmap as heatmap
from .style import (
    BLUE as BLUE,
    GREEN as GREEN,
    GREY as GREY,
    LIGHT_GREY as LIGHT_GREY,
    ORANGE as ORANGE,
    OURS as OURS,
    PALETTE as PALETTE,
    PAPER as PAPER,
    RED as RED,
    SKY as SKY,
    category_colours as category_colours,
    colour_key as colour_key,
    footnote as footnote,
    grid as grid,
    ink_on as ink_on,
    scale_bar as scale_bar,
    shorten as shorten,
    subplots as subplots,
)
from .tissue import (
    category_maps as category_maps,
    example_images as example_images,
    image_panels as image_panels,
    marker_maps as marker_maps,
    overlay as overlay,
    painted_cells as painted_cells,
    tissue_map as tissue_map,
)
