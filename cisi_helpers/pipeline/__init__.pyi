from .plan import Settings as Settings
from .run import Outcome as Outcome, cells_from_images as cells_from_images
