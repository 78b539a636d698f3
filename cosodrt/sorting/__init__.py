"""Sorting a mix of images into groups by the class of their objects, without being told how many there are."""

from cosodrt.sorting.grouping import Sorting, group

__all__ = ["Sorting", "group"]
