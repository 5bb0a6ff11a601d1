"""The commands' reports. Each function fills in a page with findings, concerns and figures."""

from cisi_helpers.book.reports.images import cells
from cisi_helpers.book.reports.page import draw
from cisi_helpers.book.reports.panels import calibrate, decode, design
from cisi_helpers.book.reports.tissue import annotate, architecture, cluster

__all__ = ["annotate", "architecture", "calibrate", "cells", "cluster", "decode", "design", "draw"]
