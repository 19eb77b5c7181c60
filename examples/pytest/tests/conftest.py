import random

import pytest


@pytest.fixture(scope="session")
def weights():
    """Stands for a costly fixture, such as a model. Each worker makes it once."""
    generator = random.Random(0)
    return [[generator.uniform(-1, 1) for _ in range(128)] for _ in range(128)]
