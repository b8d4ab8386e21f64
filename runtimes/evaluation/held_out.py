"""Selection of the photos that `eval` scores, and their relation to the model's training photos."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..datasets import Sample
from ..splits import exclude_training_photos, select_split


@dataclass(frozen=True)
class Selection:
    """The photos to score."""

    samples: list[Sample]
    split: str
    training_photo_count: int | None
    """How many of them the model was trained or selected on. None if the model has no training digests."""
    notes: list[str]

    @property
    def is_held_out(self) -> bool | None:
        """None if unknown. Digests miss a re-encoded copy, so True also needs a split that training skips."""
        if self.training_photo_count:
            return False
        return True if self.training_photo_count == 0 and self.split in ("val", "test") else None

    def describe_status(self) -> str:
        """Return one sentence that says whether the scores are held out."""
        if self.training_photo_count is None:
            return "Not known to be held out: the model has no record of its training photos"
        if self.training_photo_count:
            return (
                f"Not held out: the model was trained or selected on {self.training_photo_count} of these "
                f"{len(self.samples)} photos"
            )
        if self.is_held_out:
            return f"Held out: the {self.split} split, and no file is among the model's training photos"
        return "No file is among the model's training photos; resized or re-encoded copies are not detected"


def select_samples(samples: Sequence[Sample], split: str, training_digests: Collection[str]) -> Selection:
    """Select a split, and compare it with a model's training photos.

    Args:
        samples: All samples of the data sets.
        split: "all", "train", "val" or "test". From "test", training photos are removed unless all are.
        training_digests: The model's `ModelInfo.training_digests`.

    Returns:
        The selection.
    """
    notes = []
    if split != "all":
        roots_with_splits = {sample.root for sample in samples if sample.split}
        samples = select_split(samples, split)
        notes += [
            f"{root} has no split of its own, so this is the {split} part of the seeded split that train uses"
            for root in dict.fromkeys(sample.root for sample in samples)
            if root not in roots_with_splits
        ]
    elif any(sample.split == "train" for sample in samples):
        notes.append("The data set's training split is scored too. Select the val or test split to skip it")
    unseen = exclude_training_photos(samples, training_digests)
    if split == "test" and 0 < len(unseen) < len(samples):
        notes.append(
            f"Skipped {len(samples) - len(unseen)} test photos that the model was trained or selected on"
        )
        samples = unseen
    return Selection(list(samples), split, len(samples) - len(unseen) if training_digests else None, notes)
