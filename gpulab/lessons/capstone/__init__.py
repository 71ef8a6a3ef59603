"""11_capstone: a real decoder, made fast one cost at a time."""

from gpulab.lessons.capstone.attention import use_our_attention
from gpulab.lessons.capstone.decoding import Sampler, encode, generate, graphed
from gpulab.lessons.capstone.encoder import graphed_encoder
from gpulab.lessons.capstone.exercises import best_case, draw_a_token, penalise, start_afresh
from gpulab.lessons.capstone.speed import generating, print_speed_table, tuning
from gpulab.lessons.capstone.step import export_step
from gpulab.lessons.capstone.weights import load

__all__ = [
    "Sampler", "best_case", "draw_a_token", "encode", "export_step", "generate", "generating",
    "graphed", "graphed_encoder", "load", "penalise", "print_speed_table", "start_afresh", "tuning",
    "use_our_attention",
]  # fmt: skip
