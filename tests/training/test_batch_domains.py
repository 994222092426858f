"""The domain index of each image in a batch."""

import pytest
import torch

from dgseg.data.discovery.loading import open_datasets
from dgseg.models.settings import Normalisation
from dgseg.progress import DEFAULT_PROGRESS
from dgseg.recipes.recipe import Recipe
from dgseg.training.batches import iter_batches
from dgseg.training.data import TrainingInputs, load_training_data
from dgseg.training.samples import TrainingSamples


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domains", "expected"), [("sources", [0, 1] * 3), ("effects", [1] * 6), ("single", [0] * 6)]
)
def test_batches_carry_domain_indices(source, target, domains, expected):
    recipe = Recipe(domains=domains, augment={"crop": 32, "effects": {"probability": 1, "kinds": ["fog"]}})
    data = load_training_data(recipe, TrainingInputs(open_datasets([source, target])), DEFAULT_PROGRESS)
    samples = TrainingSamples(data, recipe, 1, Normalisation(), [], seed=0)
    actual = [batch.domains.tolist() for batch in iter_batches(samples, range(3), 6, torch.device("cpu"), 0)]
    assert actual == [expected] * 3
