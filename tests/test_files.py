import pytest

from foveate.files import check_writable, replacing


@pytest.mark.parametrize("before", [None, "old"])
@pytest.mark.parametrize("ending", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_write_leaves_the_folder_as_it_was(before, ending, tmp_path):
    path = tmp_path / "é a.json"
    if before:
        path.write_text(before)
    check_writable(path, (".json",))
    with pytest.raises(ending), replacing(path) as draft:
        draft.write_text("half")
        raise ending
    assert [x.read_text() for x in tmp_path.iterdir()] == [before] * bool(before)


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    path, link = tmp_path / "a.txt", tmp_path / "link.txt"
    path.touch(0o600)
    link.symlink_to(path)
    with replacing(link) as draft:
        draft.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)


@pytest.mark.parametrize(("name", "cause"), [("", "a folder"), ("none/a.png", "No such file"), ("a" * 300, "too long")])
def test_a_path_that_cannot_be_written_is_refused(name, cause, tmp_path):
    with pytest.raises(ValueError, match=f"cannot write .*{cause}"):
        check_writable(tmp_path / name)
