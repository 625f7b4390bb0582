"""What the HDF5 plugin reads leaves the origin once."""

import time

import pytest
from harness import MIB, disk_bytes
from hdf5 import MPI, NATIVE, programs, python
from origins import files_under
from testbed import user_directory, wait_for

SIZE = 32 * MIB
CHECK = "assert (h5py.File('data.h5')['data'][:].ravel() == numpy.arange(1 << 22)).all()"
IMAGES = ["--input", "images.h5", "--shuffle", "--batch_size", "8", "--num_batches", "16"]


@pytest.fixture
def data(hdf5):
    hdf5.python("h5py.File('data.h5', 'w')['data'] = numpy.arange(1 << 22).reshape(512, -1)", env=NATIVE)
    time.sleep(2.1)
    return hdf5


@pytest.fixture
def images(hdf5):
    hdf5.on_ranks(programs(hdf5.bed, MPI) / "prepare_dataset", "--num_images", 256, "--sz", 104)
    time.sleep(2.1)
    return hdf5


def settle(hdf5):
    wait_for(lambda: not hdf5.forebay.processes(), "the daemon to end")


def sent(hdf5, work):
    """The bytes that the head sends for `work`, with nothing left in the file system's own client."""
    for node in ["node0", "node1"]:
        hdf5.bed.remount_shared(node)
    before = hdf5.bed.head_bytes_sent()
    work()
    settle(hdf5)
    return hdf5.bed.head_bytes_sent() - before


def test_any_selection_is_served_to_a_later_process_and_its_forked_workers(data):
    code = """
    import multiprocessing
    data, truth = h5py.File("data.h5")["data"], numpy.arange(1 << 22).reshape(512, -1)
    assert data[0, 1] == 1
    def check(seed):
        own = h5py.File("data.h5")["data"] if seed % 2 else data
        parts = [numpy.s_[seed::7], numpy.s_[:, seed::1001], numpy.s_[[seed, 100, 511]], numpy.s_[seed, 5:9]]
        return all((own[part] == truth[part]).all() for part in parts)
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert all(pool.map(check, range(8), 1)) and check(2)
    """
    assert SIZE <= sent(data, lambda: data.python(code))
    assert sent(data, lambda: data.python(code)) < MIB
    assert SIZE <= data.blocks_bytes() < 1.1 * SIZE


def test_a_changed_file_and_a_damaged_cache_give_the_right_values(data):
    data.python(CHECK)
    settle(data)
    for path in files_under(data.forebay.cache / "forebay-2000/blocks"):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"damage")
    data.python(CHECK)
    change = "file = h5py.File('data.h5', 'r+'); assert file['data'][9, 0] > 0; file['data'][9] = -1"
    data.python(f"{change}; assert file['data'][9].max() == -1")
    data.python("assert h5py.File('data.h5')['data'][9].max() == -1")


def test_reads_go_on_when_the_daemon_is_killed(data):
    code = f"""
    data = h5py.File("data.h5")["data"]
    print(data[0, 1], flush=True)
    input()
    assert data[-1, -1] == (1 << 22) - 1
    data.file.close()
    {CHECK}
    """
    reader = data.start(*python(code))
    assert reader.stdout.readline() == "1\n"
    data.forebay.shell(f"kill -9 {data.forebay.status(data.path)['pid']}")
    reader.stdin.write("\n")
    assert data.forebay.finish(reader).stderr.count("without the cache") == 1
    settle(data)
    assert data.blocks_bytes() >= SIZE


@pytest.mark.parametrize(("policy", "kept"), [("LRU", "bcd"), ("LFU", "acd"), ("FIFO", "bcd"), ("LIFO", "abd")])
def test_each_policy_keeps_what_its_name_says(hdf5, policy, kept):
    hdf5.python("for name in 'abcd': h5py.File(name, 'w')['data'] = numpy.ones(1 << 19)", env=NATIVE)
    hdf5.configure(storage_path=hdf5.forebay.cache, storage_size=14e6, replacement_policy=policy)
    time.sleep(2.1)
    order = {"LRU": "bacbcd", "LFU": "aaabccd"}.get(policy, "abcad")
    read = "import time\nfor name in sys.argv[1]: h5py.File(name)['data'][:]; time.sleep(0.1)"
    hdf5.run(*python(read), order)
    settle(hdf5)
    assert sent(hdf5, lambda: hdf5.run(*python(read), kept)) < MIB
    assert hdf5.blocks_bytes() <= 14e6


def test_memory_and_a_global_scope_hold_the_blocks_elsewhere(data, small_disk, new_origin):
    memory = small_disk(4 * SIZE)
    data.configure(storage_type="MEMORY", storage_path="/is/not/used")
    data.python(CHECK, env={"FOREBAY_CACHE_DIR": str(memory)})
    burst_buffer = new_origin("directory").path
    data.configure(storage_type="BURST_BUFFER", storage_scope="GLOBAL", storage_path=burst_buffer)
    data.python(CHECK)
    settle(data)
    assert data.blocks_bytes(memory) >= SIZE and data.blocks_bytes() == 0
    assert sum(path.stat().st_size for path in files_under(burst_buffer)) >= SIZE


def test_ranks_share_a_budget_that_is_smaller_than_the_data(images):
    images.configure(storage_path=images.forebay.cache, storage_size="10MiB")
    images.on_ranks(programs(images.bed, MPI) / "read_cache", *IMAGES, "--epochs", 2, "--mpio_collective")
    settle(images)
    assert 2 * MIB < disk_bytes(images.forebay.cache) <= 10 * MIB


def test_a_shuffled_epoch_on_two_nodes_leaves_the_origin_alone(images, cluster):
    size, read = (images.path / "images.h5").stat().st_size, programs(images.bed, MPI) / "read_cache"
    assert size <= sent(images, lambda: images.on_nodes(cluster, read, *IMAGES, "--epochs", "3")) < 2 * size
    assert sent(images, lambda: images.on_nodes(cluster, read, *IMAGES, "--rank_shift", "1")) < MIB


def test_a_prefetch_at_open_loads_the_dataset_for_the_benchmarks(images):
    built = programs(images.bed, MPI)
    images.python("h5py.File('images.h5')['group/dataset']", env={"DATASET_PREFETCH_AT_OPEN": "yes"})
    dropping = ["--num_epochs", 2, "--drop_pages", "--local_storage", images.forebay.cache]

    def read():
        for program in [[built / "read_cache"], [MPI / "bin/python", built / "read_cache.py"]]:
            assert images.on_ranks(*program, *IMAGES, *dropping, env={"EXPLICIT": "yes"}).stdout.count("MB/sec") == 2

    assert sent(images, read) < MIB


def test_under_a_mount_bytes_are_cached_once(data, directory):
    env = data.environment | {"HDF5_CACHE_LOG_LEVEL": "info"}
    result = data.forebay.run(directory, python(f"{CHECK}; h5py.File('new.h5', 'w')['data'] = [1]"), env=env)
    assert "data.h5 is used directly, since Forebay's mount" in result.stderr and "through" not in result.stderr
    assert SIZE <= data.blocks_bytes() < 1.1 * SIZE


def test_a_file_on_the_tiers_own_disk_is_not_copied(hdf5):
    hdf5.path = user_directory(hdf5.forebay.home / "near")
    hdf5.python("import time; h5py.File('a', 'w')['b'] = numpy.ones(1 << 20); time.sleep(0.2); h5py.File('a')['b'][:]")
    assert disk_bytes(hdf5.forebay.cache) < MIB < disk_bytes(hdf5.path)
