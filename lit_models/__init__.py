"""The models, as LightningModules."""

from .base import BaseModule
from .causal_lm import CausalLM
from .conformer import Conformer
from .gpt import GPT
from .graphmert import GraphMERT
from .music import MusicTransformer
from .options import LanguageModelOptions, TrainingOptions
from .pretrained_lm import PretrainedLM
from .trntr import TRNTR

__all__ = [
    "GPT",
    "TRNTR",
    "BaseModule",
    "CausalLM",
    "Conformer",
    "GraphMERT",
    "LanguageModelOptions",
    "MusicTransformer",
    "PretrainedLM",
    "TrainingOptions",
]
