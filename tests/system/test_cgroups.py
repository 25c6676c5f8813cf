"""Reading a container's limits."""

from vecenv.cli import doctor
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
    assert cgroups.constrain(9000, 8000, folders) == (1000, 500)
    assert cgroups.cpu_quota(folders) == 2


def test_a_container_finds_its_v1_cgroup_at_the_mounts_root():
    mounts = "40 30 0:35 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    assert cgroups.locate("memory", "4:memory:/docker/abc\n0::/\n", mounts) == ("/sys/fs/cgroup/memory",)


def test_memory_high_and_a_v1_limit_from_above_count(tmp_path):
    for version, files in enumerate([
        {"memory.max": "5000", "memory.high": "1000", "memory.current": "900"},
        {"memory.limit_in_bytes": str(2**63), "memory.usage_in_bytes": "900",
         "memory.stat": "hierarchical_memory_limit 1000"},
    ]):  # fmt: skip
        (folder := tmp_path / str(version)).mkdir()
        for name, text in files.items():
            (folder / name).write_text(text + "\n")
        assert cgroups.constrain(9000, 8000, (str(folder),)) == (1000, 100)


def test_doctor_warns_where_the_kernel_would_kill_the_trainer_too(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "own", lambda controller: (str(tmp_path),))
    for setting in ("0", "1"):
        (tmp_path / "memory.oom.group").write_text(setting + "\n")
        remedies = [finding.remedy for finding in doctor._machine() if finding.check == "oom group"]
        assert ["total_limit" in remedy for remedy in remedies] == [True] * int(setting)
