import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.runtime import input_files
from ddl_mpi.storage.atomic import write_text

pytestmark = pytest.mark.mpi(min_size=2)


def test_the_root_does_not_replace_what_another_rank_has_read(world, tmp_path):
    path = world.broadcast(tmp_path / "input")
    world.on_root(lambda: path.write_text("mine"))
    with input_files.protected():
        with world.together():
            assert world.is_root or path.read_text()
        with pytest.raises(InputError, match="is an input"):
            world.on_root(lambda: write_text(path, ""))
    assert path.read_text() == "mine"
