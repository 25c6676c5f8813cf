"""Reading a container's limits."""

from vecenv.system import cgroups


def test_cgroup_v2_limits_are_read_up_the_hierarchy(tmp_path):
    mounts = f"30 20 0:26 / {tmp_path} rw - cgroup2 cgroup2 rw\n"
    folders = cgroups.locate("memory", "0::/pod/box\n", mounts)
    assert folders == (f"{tmp_path}/pod/box", f"{tmp_path}/pod", str(tmp_path))
    (tmp_path / "pod/box").mkdir(parents=True)
    files = {
        "box/memory.max": "max", "memory.max": "1000", "memory.current": "900", "cpu.max": "150000 100000",
        "memory.stat": "anon 400\nfile 500\nshmem 100\nactive_file 150\ninactive_file 250", "box/cpu.max": "max 100000",
    }  # fmt: skip
    for name, text in files.items():
        (tmp_path / "pod" / name).write_text(text + "\n")
    assert cgroups.constrain(9000, 8000, folders) == (1000, 500) and cgroups.cpu_quota(folders) == 2


def test_a_container_finds_its_v1_cgroup_at_the_mounts_root():
    mounts = "40 30 0:35 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    assert cgroups.locate("memory", "4:memory:/docker/abc\n0::/\n", mounts) == ("/sys/fs/cgroup/memory",)
