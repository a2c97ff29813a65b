"""Checkpoints, CSV and export."""

from worldnets.io.checkpoint import load, save
from worldnets.io.csv import load_csv, save_csv
from worldnets.io.export import export_rollout, export_step

__all__ = ["export_rollout", "export_step", "load", "load_csv", "save", "save_csv"]
