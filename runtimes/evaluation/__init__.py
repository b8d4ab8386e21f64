"""Metrics, and scoring of a model on a data set."""

from .scoring import Evaluation, evaluate, find_task_samples, get_primary_metric

__all__ = ["Evaluation", "evaluate", "find_task_samples", "get_primary_metric"]
