"""Real programs that write through `forebay run`. Each result is checked again with no cache, from the origin."""

import io
import os
import tarfile

import pytest
from harness import KIB, noise
from origins import read_tree
from testbed import TOOLS

pytestmark = pytest.mark.timeout(120)

FSX = """
flen = 3000000
[opsize]
max = 300000
[weights]
close_open = 2
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
"""
FIO = """
[global]
verify=crc32c
verify_state_save=0
randseed=1
[sequential]
rw=write
bs=1m
size=24m
end_fsync=1
[scattered]
rw=randwrite
bs=4k
size=2m
numjobs=2
[mapped]
ioengine=mmap
rw=randwrite
bs=16k
size=4m
[direct]
direct=1
rw=randwrite
bs=64k
size=4m
"""
GIT = """
    git config --global user.name tester; git config --global user.email tester@example.invalid
    git init -q -b main --template= repository; cd repository
    mkdir src; for i in 1 2 3 4 5; do seq $((i * 200)) >src/$i; done
    git add .; git commit -qm first
    git checkout -qb side; git mv src lib; git commit -qm move
    git checkout -q main; echo more >>src/1; git commit -qam change
    git merge -q --no-edit side; git gc -q
"""
SAVE_WITH_TORCH = """
import os, shutil, sys, torch
from safetensors.torch import load_file, save_file

def state(step):
    torch.manual_seed(step)
    return torch.nn.Sequential(torch.nn.Linear(1000, 2000), torch.nn.Linear(2000, 10)).state_dict()

for root in sys.argv[2:]:
    os.chdir(root)
    if sys.argv[1] == "save":
        for step in range(3):
            os.mkdir("draft")
            torch.save(state(step), "draft/model.pt")
            save_file(state(step), "draft/model.safetensors")
            os.rename("draft", f"step{step}")
            with open("latest", "w") as marker:
                marker.write(f"step{step}")
            if step:
                shutil.rmtree(f"step{step - 1}")
    else:
        latest = open("latest").read()
        for loaded in (torch.load(f"{latest}/model.pt", mmap=True), load_file(f"{latest}/model.safetensors")):
            torch.testing.assert_close(loaded, dict(state(2)), rtol=0, atol=0)
"""


def afresh(forebay, origin, script):
    return forebay.run(origin, script, "--cache-size=0").stdout


def source_tree():
    return {f"pkg{n % 4}/sub{n % 3}/file{n}": noise(n * n * KIB // 10, n) for n in range(60)}


def test_fsx(forebay, origin, durability):
    (forebay.home / "fsx.toml").write_text(FSX)
    result = forebay.run(origin, "fsx -f ~/fsx.toml -N 500 -S 1 -P ~/tmp a >&2; sha256sum a", durability)
    assert afresh(forebay, origin, "sha256sum a") == result.stdout


def test_fio_with_verification(forebay, origin, durability):
    (forebay.home / "jobs.fio").write_text(FIO)
    forebay.run(origin, "fio ~/jobs.fio", durability)
    assert afresh(forebay, origin, "fio --verify_only ~/jobs.fio").count("err= 0") == 5


def test_git(forebay, origin, durability):
    forebay.run(origin, GIT, durability)
    script = "cd repository; git fsck --strict >&2; git status --porcelain; git rev-list --count HEAD; tail -1 lib/1"
    assert afresh(forebay, origin, script) == "4\nmore\n"


def test_tar(forebay, origin, durability):
    files = source_tree()
    with tarfile.open(forebay.home / "tree.tar", "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1_000_000_000
            archive.addfile(member, io.BytesIO(content))
    assert "tar:" not in forebay.run(origin, "tar -xf ~/tree.tar; tar -xf ~/tree.tar", durability).stderr
    assert origin.files() == files
    assert set(afresh(forebay, origin, "find . -type f -printf '%Ts\\n'").split()) == {"1000000000"}


def test_rsync(forebay, origin, durability):
    source = forebay.home / "source"
    for name, content in source_tree().items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
        os.utime(source / name, (1e9, 1e9))
    forebay.shell(f"chown -R tester: {source}", root=True)
    change = "rm -r ~/source/pkg0; echo more >>~/source/pkg1/sub1/file1"
    forebay.run(origin, f"rsync -a ~/source/ copy; {change}; rsync -a --delete ~/source/ copy", durability)
    assert origin.files() == {f"copy/{name}": content for name, content in read_tree(source).items()}
    assert afresh(forebay, origin, "rsync -rtOin --delete ~/source/ copy") == ""


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_with_two_writers(forebay, origin, durability, journal):
    script = f"""
        sqlite3 db 'pragma journal_mode={journal}; create table t(x)' >/dev/null
        add() {{ yes 'insert into t values(randomblob(9000));' | head -10 | sqlite3 -bail -cmd '.timeout 60000' db; }}
        set +o pipefail; add & add; wait $!
        sqlite3 db 'begin; delete from t; rollback; vacuum'
    """
    forebay.run(origin, script, durability)
    assert afresh(forebay, origin, "sqlite3 db 'pragma integrity_check; select count(*) from t'") == "ok\n20\n"


def test_pytorch_and_safetensors_checkpoints(forebay, new_origin):
    """One process serves every case, since importing PyTorch takes longer than the saves."""
    cases = [(new_origin(kind), flag) for kind in ("directory", "s3") for flag in ("store", "node")]
    program = [TOOLS / "pytorch/bin/python", "-c", SAVE_WITH_TORCH]
    for verb, flags in [("save", []), ("load", ["--cache-size=0"])]:
        mounts = [forebay.mount(origin, f"--durability={flag}", *flags, root=False) for origin, flag in cases]
        forebay.finish(forebay.spawn(*program, verb, *(mount.path for mount in mounts)))
        for mount in mounts:
            mount.unmount()
    for origin, _ in cases:
        assert sorted(origin.sizes()) == ["latest", "step2/model.pt", "step2/model.safetensors"]
