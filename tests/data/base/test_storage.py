import pytest

from longstride.data.base.storage import Folder


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    if request.param == "local":
        return Folder(str(tmp_path / "a [1]"))
    s3 = request.getfixturevalue("s3")
    return Folder(f"{s3.new_bucket()}/a", {"endpoint_url": s3.endpoint})


def test_a_folder_behaves_alike_on_a_disk_and_in_a_bucket(folder):
    assert folder.names() == [] and folder.entry("x") is None
    folder.write("x.bin", b"0123456789")
    folder.write_blocks("inner/y.bin", [b"ab", b"c"])
    assert folder.names() == ["inner", "x.bin"] and sorted(folder.glob("**/*.bin")) == ["inner/y.bin", "x.bin"]
    assert {name: entry.is_folder for name, entry in folder.entries().items()} == {"inner": True, "x.bin": False}
    assert (folder.size("x.bin"), folder.read("x.bin", 2, 3), folder.read("x.bin", 0, 1)) == (10, b"234", b"0")
    assert (folder / "inner").read("y.bin") == b"".join(folder.read_blocks("inner/y.bin")) == b"abc"
    folder.remove("x.bin")
    assert folder.names() == ["inner"]
    folder.remove_all()
    assert folder.names() == []
