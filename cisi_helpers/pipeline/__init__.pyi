from .decoding import Decoded as Decoded, decode_images as decode_images
from .plan import Settings as Settings
from .run import Outcome as Outcome, cells_from_images as cells_from_images
from .training import TrainingSet as TrainingSet, training_set as training_set
