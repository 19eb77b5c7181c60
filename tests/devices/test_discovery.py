import re
import shutil

import pytest
from commands import eventually
from fake_smi import FakeSmi, uuid
from process_marks import is_alive, pid_in

from npuflow.devices import cuda
from npuflow.devices.ascend import parse_health
from npuflow.devices.card import CardUsage, card_env, no_card_env
from npuflow.devices.discovery import (
    check_health,
    find_cards,
    presmoke_arch,
    read_usage,
    with_free_memory,
)
from npuflow.processes.clock import Clock
from npuflow.suites.errors import InputError, MachineError


@pytest.fixture(autouse=True)
def _no_real_nodes(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "NODES", tmp_path)


@pytest.fixture
def machine(tmp_path):
    """Makes a fake tool, and hides any real one."""

    def make(cards=4, device="ascend", name=None, **variables):
        smi = FakeSmi(tmp_path / "smi", cards, device, name)
        return smi, smi.environ(PATH=str(smi.tool.parent), **variables)

    return make


@pytest.fixture
def bare(tmp_path):
    return {"PATH": str(tmp_path), "NPU_CARD_DEV_GLOB": f"{tmp_path}/davinci*"}


def ids(environ, wanted=None, device="auto", **options):
    found = find_cards(device, wanted, environ=environ, **options)
    return [(card.id, card.logical_id) for card in found.cards]


@pytest.mark.parametrize(
    ("sample", "expected", "kind"),
    [
        ("910b4", [(n, n, n, "0") for n in "01234567"], "Ascend 910B4"),
        ("910b4_subset", [("2", "0", "2", "0"), ("4", "1", "4", "0")], "Ascend 910B4"),
        ("910c_excerpt", [tuple(row) for row in ("0000", "1101", "2210", "3311")], "Ascend 910"),
    ],
)
def test_recorded_listings_give_the_right_cards(machine, shared_data, sample, expected, kind):
    smi, environ = machine(0)
    smi.set_listing((shared_data / "npu-smi" / f"info-m_{sample}.txt").read_text())
    cards = find_cards("ascend", None, environ=environ).cards
    assert [(card.id, card.logical_id, *card.address) for card in cards] == expected
    assert {card.kind for card in cards} == {kind}
    assert presmoke_arch(cards) == "dav-2201"


def test_recorded_health_is_ok(shared_data):
    assert parse_health((shared_data / "npu-smi" / "health_ok.txt").read_text()).state == "ok"


def test_a_container_keeps_physical_and_logical_ids_apart(machine):
    _, environ = machine([4, 5])
    _, second = find_cards("auto", None, environ=environ).cards
    assert (second.id, second.key) == ("5", "ascend-5")
    assert (second.env["ASCEND_RT_VISIBLE_DEVICES"], second.env["ASCEND_DEVICE_ID"]) == ("1", "0")
    assert ids(environ, ["5"]) == ids(environ, ["1"], logical=True) == [("5", "1")]


def test_only_cards_with_a_node_count_when_the_tool_sees_the_whole_host(machine):
    smi, environ = machine(8)
    smi.set_nodes([4, 5])
    assert ids(environ) == [("4", "0"), ("5", "1")]


def test_a_narrow_glob_picks_cards_without_renumbering_them(machine):
    smi, environ = machine(8)
    environ["NPU_CARD_DEV_GLOB"] = f"{smi.folder}/dev/davinci[45]"
    assert ids(environ) == [("4", "4"), ("5", "5")]


def test_nodes_alone_give_the_same_keys_and_unknown_health(machine):
    smi, environ = machine([4, 10])
    smi.tool.unlink()
    found = find_cards("auto", None, environ=environ)
    assert [(c.key, c.logical_id) for c in found.cards] == [("ascend-4", "0"), ("ascend-10", "1")]
    assert "not on PATH" in found.notices[0]
    assert check_health(found.cards[0], environ).state == "unknown"


def test_chips_that_share_a_board_are_named_by_their_nodes(machine):
    smi, environ = machine([2, 3])
    smi.set_listing(
        "NPU ID  Chip ID  Chip Logic ID  Chip Name\n224 0 0 Ascend 310P3\n224 1 1 Ascend 310P3\n"
    )
    cards = find_cards("auto", None, environ=environ).cards
    assert [(card.id, *card.address) for card in cards] == [("2", "224", "0"), ("3", "224", "1")]


def test_a_950_needs_no_logical_column_and_no_chip_option(machine):
    smi, environ = machine(0)
    smi.set_listing(
        "NPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name\n"
        "6 0 0 6 Ascend950PR\n6 0 1 - Mcu\n7 1 0 7 Ascend950PR\n"
    )
    smi.refuse_chip_option()
    smi.set_health(7, "Alarm")
    cards = find_cards("auto", None, environ=environ).cards
    assert [(card.id, card.logical_id) for card in cards] == [("6", "0"), ("7", "1")]
    assert [check_health(card, environ).state for card in cards] == ["ok", "sick"]
    assert presmoke_arch(cards) == "dav-3510"


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("Ascend 910B2C", "dav-2201"),
        ("Ascend910_9391", "dav-2201"),
        ("Ascend910_9599", "dav-3510"),
        ("Ascend 310B4", None),
        ("Ascend 910A", None),
        ("Ascend 910B", None),
        ("Ascend 910B3", "dav-2201"),
    ],
)
def test_the_arch_comes_from_the_name_of_the_chip(machine, name, arch):
    _, environ = machine(1, name=name)
    assert presmoke_arch(find_cards("auto", None, environ=environ).cards) == arch


@pytest.mark.parametrize(
    ("device", "variable", "value", "visible"),
    [
        ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "1,3", "57"),
        ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "1, 3", "5"),
        ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "2,1,3", "6"),
        ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "0,9,3", "4"),
        ("ascend", "ASCEND_VISIBLE_DEVICES", "4,6-7", "467"),
        ("ascend", "ASCEND_VISIBLE_DEVICES", "Ascend910-4,Ascend910-6", "46"),
        ("ascend", "ASCEND_VISIBLE_DEVICES", "Ascend310P-2c.1cpu-100-5", "5"),
        ("ascend", "ASCEND_VISIBLE_DEVICES", "0-3", "4567"),
        ("ascend", "ASCEND_VISIBLE_DEVICES", "void", "4567"),
        ("cuda", "NVIDIA_VISIBLE_DEVICES", f"{uuid(5)},{uuid(7)}", "57"),
        ("cuda", "NVIDIA_VISIBLE_DEVICES", "6", "6"),
        ("cuda", "NVIDIA_VISIBLE_DEVICES", "nvidia.com/gpu=4", "4"),
        ("cuda", "NVIDIA_VISIBLE_DEVICES", "nvidia.com/gpu=all", "4567"),
        ("cuda", "NVIDIA_VISIBLE_DEVICES", "0,1,2,3", "4567"),
        ("rocm", "ROCR_VISIBLE_DEVICES", "3,1", "57"),
        ("rocm", "ROCR_VISIBLE_DEVICES", "GPU-000000000000abc6", "6"),
        ("rocm", "HIP_VISIBLE_DEVICES", "1,9,2", "5"),
        ("rocm", "CUDA_VISIBLE_DEVICES", "2", "6"),
        ("rocm", "AMD_VISIBLE_DEVICES", "4,0xabc7", "47"),
        ("cuda", "CUDA_VISIBLE_DEVICES", "7,5", "57"),
        ("cuda", "CUDA_VISIBLE_DEVICES", "4,-1,5", "4"),
        ("cuda", "CUDA_VISIBLE_DEVICES", uuid(6)[:10], "6"),
    ],
)
def test_hidden_cards_stay_hidden(machine, device, variable, value, visible):
    _, environ = machine([4, 5, 6, 7], device, **{variable: value})
    assert "".join(physical for physical, _ in ids(environ)) == visible


@pytest.mark.parametrize(
    ("wanted", "hiding", "cause"),
    [
        (["9"], "0,1", "no ascend card '9'. Choose from 0, 1"),
        (["2"], "0,1", "hidden by ASCEND_RT_VISIBLE_DEVICES=0,1"),
        (None, "", "Every ascend card is hidden"),
        (["0", "0"], "0", "listed 2 times"),
        ([""], "0", "empty"),
    ],
)
def test_a_bad_choice_names_its_cause(machine, wanted, hiding, cause):
    _, environ = machine(ASCEND_RT_VISIBLE_DEVICES=hiding)
    with pytest.raises(InputError, match=cause):
        ids(environ, wanted)


def test_a_pods_cards_and_the_runtimes_variable_both_hide(machine):
    _, environ = machine(4, ASCEND_VISIBLE_DEVICES="2,3", ASCEND_RT_VISIBLE_DEVICES="1,2")
    assert ids(environ) == [("2", "2")]


def test_a_pod_that_was_given_its_cards_as_files_or_none_uses_no_others(machine, tmp_path):
    (tmp_path / "given" / uuid(1)).mkdir(parents=True)
    _, environ = machine(2, "cuda", NVIDIA_VISIBLE_DEVICES=str(tmp_path / "given"))
    assert ids(environ) == [("1", "1")]
    with pytest.raises(InputError, match="hidden by NVIDIA_VISIBLE_DEVICES=none"):
        ids(environ | {"NVIDIA_VISIBLE_DEVICES": "none"})


@pytest.mark.parametrize(
    ("given", "rc", "value"), [("0,1", 0, "1"), (uuid(1), 0, uuid(1)), ("0,1", 15, uuid(1))]
)
def test_a_cuda_run_gets_an_index_unless_the_user_gave_uuids_or_a_card_is_lost(
    machine, given, rc, value
):
    smi, environ = machine(2, "cuda", CUDA_VISIBLE_DEVICES=given)
    (smi.folder / "rc").write_text(str(rc))
    (card,) = find_cards("auto", ["1"], environ=environ).cards
    assert card.env == {"CUDA_VISIBLE_DEVICES": value, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert card.key == f"cuda-{uuid(1)}"


def test_indices_that_cuda_may_read_in_another_order_are_refused(machine):
    smi, environ = machine(0, "cuda", CUDA_VISIBLE_DEVICES="0")
    smi.set_listing(f"0, {uuid(0)}, Default, T400\n1, {uuid(1)}, Default, H100\n")
    with pytest.raises(InputError, match="Set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        ids(environ)
    assert ids(environ | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == [("0", "0")]
    assert ids(environ | {"CUDA_VISIBLE_DEVICES": uuid(1)}) == [("1", "1")]


@pytest.mark.parametrize(
    "hiding", [{"CUDA_VISIBLE_DEVICES": "MIG-bb"}, {"NVIDIA_VISIBLE_DEVICES": "0:1"}]
)
def test_a_mig_instance_that_is_named_is_a_card(machine, hiding):
    smi, environ = machine(2, "cuda", "A30", **hiding)
    rows = [f"GPU 0: A30 (UUID: {uuid(0)})", "  MIG 2g.12gb  Device  0: (UUID: MIG-aa)"]
    rows += ["  MIG 1g.6gb   Device  1: (UUID: MIG-bb)", f"GPU 1: A30 (UUID: {uuid(1)})"]
    (smi.folder / "instances").write_text("\n".join(rows))
    (card,) = find_cards("auto", None, environ=environ).cards
    assert (card.id, card.kind, card.key) == ("0:1", "A30 1g.6gb", "cuda-MIG-bb")
    assert card.env == {"CUDA_VISIBLE_DEVICES": "MIG-bb"}
    assert check_health(card, environ).state == "ok"


def test_recorded_mig_instances_are_found(machine, shared_data):
    smi, environ = machine(1, "cuda", "H100", NVIDIA_VISIBLE_DEVICES="0:0,0:3")
    shutil.copy(shared_data / "nvidia-smi" / "L_h100_590_mig.txt", smi.folder / "instances")
    cards = find_cards("auto", None, environ=environ).cards
    assert [card.kind for card in cards] == ["H100 3g.40gb", "H100 1g.10gb"]


@pytest.mark.parametrize(
    ("details", "state"),
    [
        ("GPU Reset Status\n  Reset Required : Yes", "sick"),
        ("GPU Reset Status\n  Reset Required : No\n  Drain and Reset Recommended : Yes", "sick"),
        ("GPU Recovery Action : Drain and Reset", "sick"),
        ("Performance State : GPU requires reset", "sick"),
        ("Compute Mode : Prohibited", "sick"),
        ("Retired Pages\n  Pending Page Blacklist : Yes", "degraded"),
        ("Reset Required : No\nReplays Since Reset : 9\nECC Mode\n  Pending : Enabled", "ok"),
    ],
)
def test_a_card_that_needs_a_reset_is_known_in_each_drivers_words(machine, details, state):
    smi, environ = machine(1, "cuda")
    (smi.folder / "details").write_text(details)
    assert check_health(find_cards("auto", None, environ=environ).cards[0], environ).state == state


@pytest.mark.parametrize(
    ("sample", "state"),
    [("a10_535", "degraded"), ("h100_590_mig", "ok"), ("h100_590_with_processes", "ok")],
)
def test_recorded_details_give_the_right_health(machine, shared_data, sample, state):
    smi, environ = machine(1, "cuda")
    shutil.copy(shared_data / "nvidia-smi" / f"q_{sample}.txt", smi.folder / "details")
    assert check_health(find_cards("auto", None, environ=environ).cards[0], environ).state == state


def free_mib(environ):
    usages = read_usage(find_cards("auto", None, environ=environ).cards, environ)
    return {card: usage.free_bytes >> 20 for card, usage in usages.items()}


@pytest.mark.parametrize("device", ["ascend", "cuda"])
def test_usage_is_read_and_a_tool_that_hangs_tells_none(machine, device):
    smi, environ = machine([4, 5], device)
    smi.fill(5, 15_000)
    (smi.folder / "processes" / "77").write_text("5 900\n")
    cards = with_free_memory(find_cards("auto", None, environ=environ).cards, environ)
    assert [card.free_memory_bytes for card in cards] == [16_000 << 20, 1_000 << 20]
    assert read_usage(cards, environ) == {
        "4": CardUsage(16_000 << 20, 16_000 << 20, 0.15),
        "5": CardUsage(16_000 << 20, 1_000 << 20, 0.15, {77: 900 << 20}),
    }
    smi.hang()
    assert read_usage(cards, environ | {"NPUFLOW_SMI_TIMEOUT_S": "0.1"}) == {}


@pytest.mark.parametrize(
    ("sample", "chips", "free", "processes"),
    [
        (
            "910b2c_with_process",
            "0 0 0 910B\n1 0 1 910B",
            [44_835, 44_849],
            [{124528: 17_400 << 20}, {}],
        ),
        ("910c_dual_chip", "1 0 0 910\n1 1 1 910", [62_420, 54_968], [{}, {990711: 7746 << 20}]),
        ("310p3_duo_excerpt", "6 0 0 310P3\n6 1 1 310P3", [43_105, 35_371], [{}, {}]),
    ],
)
def test_recorded_tables_give_each_chips_usage(
    machine, shared_data, sample, chips, free, processes
):
    smi, environ = machine(2)
    smi.set_listing(f"NPU ID  Chip ID  Chip Logic ID  Chip Name\n{chips}\n")
    table = shared_data / "npu-smi" / f"info_{sample}.txt"
    smi.tool.write_text(smi.tool.read_text().replace("memory row", f"cat '{table}'"))
    usages = read_usage(find_cards("auto", None, environ=environ).cards, environ).values()
    assert [(usage.free_bytes >> 20, usage.busy) for usage in usages] == [(mib, 0) for mib in free]
    assert [usage.processes for usage in usages] == processes


def test_a_card_for_one_process_has_no_room_once_it_has_one(machine):
    smi, environ = machine(2, "cuda")
    smi.set_listing("".join(f"{n}, {uuid(n)}, Exclusive_Process, A100\n" for n in (0, 1)))
    (smi.folder / "processes" / "77").write_text("0 [N/A]\n")
    assert free_mib(environ) == {"0": 0, "1": 16_000}


@pytest.mark.parametrize(
    ("device", "text", "rc"),
    [
        ("cuda", "No devices were found", 6),
        ("cuda", "", 0),
        ("ascend", "NPU ID  Chip ID  Chip Name", 0),
        ("rocm", "{}", 0),
    ],
)
def test_a_driver_that_has_lost_every_card_is_an_error_and_no_fallback(machine, device, text, rc):
    smi, environ = machine(0, device)
    smi.set_listing(text, rc)
    with pytest.raises(MachineError, match=f"driver for {device} cards, but .* lists no card"):
        ids(environ)


def test_device_nodes_whose_tool_is_not_on_the_path_are_no_fallback(bare, tmp_path):
    (tmp_path / "nvidia0").touch()
    with pytest.raises(MachineError, match="nvidia-smi is not on PATH"):
        ids(bare)


def test_host_cards_hide_the_cards_that_the_machine_has_and_no_others(machine, bare):
    _, environ = machine(2, "cuda")
    assert find_cards("host", None, environ=environ).cards[0].env == {"CUDA_VISIBLE_DEVICES": ""}
    assert find_cards("host", None, environ=bare).cards[0].env == {}
    assert find_cards("host", None, variable="MLU", environ=bare).cards[0].env == {"MLU": ""}


def test_any_vendors_cards_are_those_named_or_those_that_its_variable_shows(bare):
    def find(wanted, **more):
        return find_cards("auto", wanted, variable="MLU_VISIBLE_DEVICES", environ=bare | more).cards

    cards = find(["2", "5"])
    assert card_env(cards) == {"MLU_VISIBLE_DEVICES": "2,5", "NPUFLOW_CARD": "2,5"}
    assert no_card_env(cards)["MLU_VISIBLE_DEVICES"] == ""
    assert (cards[0].kind, cards[0].key) == ("MLU", "MLU_VISIBLE_DEVICES-2")
    assert find(None, MLU_VISIBLE_DEVICES="2,5") == cards
    with pytest.raises(InputError, match="Name the cards"):
        find(None)
    with pytest.raises(InputError, match="Card 1 is hidden by MLU_VISIBLE_DEVICES=2"):
        find(["1"], MLU_VISIBLE_DEVICES="2")
    with pytest.raises(InputError, match="cannot name a variable"):
        find_cards("auto", ["0"], variable="$MLU=0", environ=bare)


def test_a_known_vendors_variable_gets_that_vendors_locks(machine, bare):
    _, environ = machine(2, "cuda")
    for each, key in ((environ, f"cuda-{uuid(1)}"), (bare, "CUDA_VISIBLE_DEVICES-1")):
        found = find_cards("auto", ["1"], variable="CUDA_VISIBLE_DEVICES", environ=each)
        assert found.cards[0].key == key


def test_auto_falls_back_to_host_only_by_saying_so(bare):
    found = find_cards("auto", None, environ=bare)
    assert found.device == "host"
    assert "No accelerator" in found.notices[0]
    assert check_health(found.cards[0], bare).state == "ok"


def test_a_suite_that_asks_for_cards_gets_host_only_on_request(bare):
    with pytest.raises(MachineError, match="suite asks for ascend"):
        find_cards("auto", None, required="ascend", environ=bare)
    assert find_cards("host", ["a"], required="ascend", environ=bare).cards[0].key == "host-a"


def test_a_host_card_cannot_be_named_like_a_path(bare):
    with pytest.raises(InputError, match="cannot name a card"):
        find_cards("host", ["a/b"], environ=bare)


@pytest.mark.parametrize("device", ["ascend", "cuda", "rocm"])
def test_a_broken_driver_is_an_error_and_no_fallback(machine, device):
    smi, environ = machine(2, device)
    smi.set_listing("the driver is not loaded", rc=9)
    with pytest.raises(MachineError, match=r"exited 9.*driver is not loaded"):
        ids(environ)


def test_a_hanging_tool_is_given_up_and_ended(machine, monkeypatch):
    smi, environ = machine(NPUFLOW_SMI_TIMEOUT_S="1")
    smi.hang()
    hung = smi.folder / "hung"
    monkeypatch.setattr(Clock, "now", lambda _: 1 if hung.exists() and hung.read_text() else 0)
    with pytest.raises(MachineError, match="`npu-smi info -m` gave no answer within 1 s"):
        ids(environ)
    eventually(lambda: not is_alive(pid_in(hung)))


@pytest.mark.parametrize("device", ["ascend", "cuda"])
def test_health_follows_what_the_tool_says_of_each_card(machine, device):
    smi, environ = machine(5, device)
    for card, word in enumerate(["OK", "Warning", "Alarm", "UNKNOWN", "hang"]):
        smi.set_health(card, word)
    *cards, hung = find_cards(device, None, environ=environ).cards
    assert [check_health(c, environ).state for c in cards] == ["ok", "ok", "sick", "unknown"]
    health = check_health(hung, environ | {"NPUFLOW_SMI_TIMEOUT_S": "0.2"})
    assert health.state == "unknown"
    assert "no answer" in health.detail


def test_a_lock_is_named_for_the_board_when_a_container_renames_its_nodes(machine, shared_data):
    smi, environ = machine([0, 1])
    smi.set_listing((shared_data / "npu-smi" / "info-m_910b3_renamed_nodes.txt").read_text())
    cards = find_cards("auto", None, environ=environ).cards
    assert [(card.id, card.key) for card in cards] == [("0", "ascend-6"), ("1", "ascend-7")]


@pytest.mark.parametrize(
    ("name", "key"), [("910B3", "ascend-6"), ("310P3", "ascend-2"), ("910", "ascend-2")]
)
def test_one_chip_of_a_board_that_may_have_two_keeps_its_nodes_lock(machine, name, key):
    smi, environ = machine([6], name=f"Ascend {name}")
    smi.set_nodes([2])
    assert [(c.id, c.key) for c in find_cards("auto", None, environ=environ).cards] == [("2", key)]


def test_a_named_alarm_is_accepted_and_the_refusal_says_how(machine):
    smi, environ = machine(1)
    (card,) = find_cards("auto", None, environ=environ).cards
    smi.set_health(0, "Alarm")
    assert "set NPUFLOW_ACCEPT_ALARMS=80E01801" in check_health(card, environ).detail
    accepting = environ | {"NPUFLOW_ACCEPT_ALARMS": "80E3A203, 0x80e01801"}
    assert check_health(card, accepting).state == "ok"
    smi.set_health(0, "Critical")
    assert check_health(card, accepting).state == "sick"


@pytest.mark.parametrize(
    ("more", "state"), [("", "ok"), (" 80E01801", "sick"), ("\n 80E01801", "sick")]
)
def test_an_accepted_alarm_hides_no_other(shared_data, more, state):
    text = (shared_data / "npu-smi" / "health_310b4_alarm.txt").read_text()
    assert parse_health(text.replace("80E3A203", f"80E3A203{more}"), ["80E3A203"]).state == state


@pytest.mark.parametrize(
    ("device", "variable", "value", "notice"),
    [
        ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "3,1", "shows only 3, .* must ascend"),
        ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "1, 3", "shows only 1, .* only commas"),
        ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "1,3", "^$"),
        ("cuda", "CUDA_VISIBLE_DEVICES", "1,9,2", "shows only 1, "),
        ("cuda", "CUDA_VISIBLE_DEVICES", "3,1", "^$"),
    ],
)
def test_a_list_of_cards_that_is_cut_short_gets_a_notice(machine, device, variable, value, notice):
    _, environ = machine(4, device, **{variable: value})
    assert re.search(notice, "".join(find_cards("auto", None, environ=environ).notices))


@pytest.mark.parametrize("name", [uuid(0).removeprefix("GPU-"), "[N/A]"])
def test_a_jetson_is_a_card_though_its_uuid_has_no_prefix(machine, name):
    smi, environ = machine(0, "cuda")
    smi.set_listing(f"0, {name}, [N/A], Orin (nvgpu)\n")
    (card,) = find_cards("auto", None, environ=environ).cards
    assert (card.kind, card.env["CUDA_VISIBLE_DEVICES"]) == ("Orin (nvgpu)", "0")
    assert check_health(card, environ).state == "ok" and "/" not in card.key
