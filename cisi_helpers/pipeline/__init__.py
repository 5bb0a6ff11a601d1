"""From a folder of images to a cell table, to decoded images, or to a panel's training set."""

import lazy_loader

# The names in __init__.pyi load on first use, which keeps start-up short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
