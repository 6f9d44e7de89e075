"""Each pretrained family on a GPU, against the reference."""

import pytest

from engine.backends import backend
from tests.cuda.support import assert_near
from tests.engine.test_every_family import ONE_OF_EACH
from tests.runner.tiny_checkpoints import CONFIGS, TEXTS, reads_pictures, run, write_checkpoint, write_picture


@pytest.mark.slow
@pytest.mark.parametrize("case", ONE_OF_EACH.split())
def test_a_family_gives_the_references_scores(gpu, case, tmp_path):
    model = write_checkpoint(tmp_path / "model", case)
    examples = [write_picture(tmp_path / "picture.png")] if reads_pictures(CONFIGS[case]) else [TEXTS, TEXTS[::-1]]
    found, wanted = (run(model, examples, backend=backend(one))[1][0] for one in ("cuda", "reference"))
    assert_near(found, wanted, 2e-5, case)
