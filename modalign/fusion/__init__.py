"""Fusion turns the tokens of one or more media into tokens of a language model's width."""

from modalign.fusion.base import Fusion, register_fusion
from modalign.fusion.controls import Pool
from modalign.fusion.converter import Converter
from modalign.fusion.perceiver import Perceiver
from modalign.fusion.scaling import PrefixScale, Standardise

__all__ = ["Converter", "Fusion", "Perceiver", "Pool", "PrefixScale", "Standardise", "register_fusion"]
