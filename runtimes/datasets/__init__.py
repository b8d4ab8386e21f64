"""Data set readers: masks, VOC, LabelMe, COCO, YOLO, class directories and image pairs."""

from .finding import find_samples, find_unlabeled_samples
from .sample import VOID, Sample
from .summary import audit
from .text_files import read_labels

__all__ = ["VOID", "Sample", "audit", "find_samples", "find_unlabeled_samples", "read_labels"]
