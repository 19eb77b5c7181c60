import json

import pytest
from fake_smi import FakeSmi

from npuflow.devices.card import CardUsage, card_env
from npuflow.devices.discovery import check_health, find_cards, read_usage
from npuflow.suites.errors import InputError


@pytest.fixture
def smi(tmp_path):
    return FakeSmi(tmp_path / "smi", 4, "rocm")


def environ_of(smi, **variables):
    return smi.environ(PATH=str(smi.tool.parent), **variables)


def cards_of(smi, **variables):
    return find_cards("rocm", None, environ=environ_of(smi, **variables)).cards


def test_a_run_gets_its_cards_by_uuid_and_hip_counts_them_from_0(smi):
    assert card_env(cards_of(smi)[2:]) == {
        "ROCR_VISIBLE_DEVICES": "GPU-000000000000abc2,GPU-000000000000abc3",
        "HIP_VISIBLE_DEVICES": "0,1",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "NPUFLOW_CARD": "2,3",
    }


def test_hip_chooses_among_the_cards_that_the_runtime_leaves(smi):
    hiding = {"ROCR_VISIBLE_DEVICES": "3,1", "HIP_VISIBLE_DEVICES": "0"}
    assert [card.id for card in cards_of(smi, **hiding, CUDA_VISIBLE_DEVICES="1")] == ["3"]
    with pytest.raises(InputError, match="Every rocm card is hidden"):
        cards_of(smi, ROCR_VISIBLE_DEVICES="1", HIP_VISIBLE_DEVICES="1")


def test_cards_with_no_uuid_of_their_own_go_by_the_order_of_their_nodes(smi):
    same = {"Unique ID": "0x7", "PCI Bus": "0000:05:00.0"}
    listed = {"card0": same | {"Node ID": "9"}, "card1": same | {"Node ID": "10"}}
    listed |= {"card2": {"Unique ID": "N/A", "Node ID": "2"}, "system": {}}
    smi.set_listing(f"WARNING: a card is asleep\n{json.dumps(listed)}\nbye")
    cards = cards_of(smi)
    assert {c.id: c.env["ROCR_VISIBLE_DEVICES"] for c in cards} == {"2": "0", "0": "1", "1": "2"}
    assert len({card.key for card in cards}) == 3


def test_a_card_that_drops_out_is_sick_and_a_tool_that_fails_convicts_none(smi):
    kept, lost = cards_of(smi)[:2]
    listed = json.loads((smi.folder / "listing").read_text())
    smi.set_listing(json.dumps({"card0": listed["card0"], "card1": listed["card2"]}))
    assert [check_health(card, environ_of(smi)).state for card in (kept, lost)] == ["ok", "sick"]
    smi.set_listing("ERROR:root:Driver not initialized")
    assert check_health(kept, environ_of(smi)).state == "unknown"


def test_usage_has_the_memory_of_each_process_whatever_its_name(smi):
    system = {"PID7": "a, 2, 1, 900, 0, unknown", "PID8": "b, 1, UNKNOWN, 0, 0"}
    listed = json.loads((smi.folder / "listing").read_text())
    smi.set_listing(json.dumps(listed | {"system": system}))
    usages = read_usage(cards_of(smi)[:1], environ_of(smi))
    assert usages == {"0": CardUsage(4000, 3000, 0.15, {7: 900})}


@pytest.mark.parametrize(("sample", "length"), [("mi100_rocm571", 1), ("mi100_rocm602", 20)])
def test_recorded_output_gives_uuids_or_indices_and_memory(smi, shared_data, sample, length):
    text = (shared_data / "rocm-smi" / f"{sample}.json").read_text()
    smi.set_listing(text)
    cards = cards_of(smi)
    assert len({card.key for card in cards}) == text.count('"Unique ID"')
    assert {len(card.env["ROCR_VISIBLE_DEVICES"]) for card in cards} == {length}
    assert all("MI100" in card.kind for card in cards)
    usages = read_usage(cards, environ_of(smi))
    assert [usage.total_bytes for usage in usages.values()] == [34_342_961_152] * len(cards)


@pytest.mark.parametrize("is_new", [True, False])
def test_amd_smi_serves_where_rocm_smi_is_missing_and_gives_the_same_locks(smi, is_new):
    keys = [card.key for card in cards_of(smi)[:2]]
    listed = [{"gpu": n, "bdf": f"0000:0{n}:00.0"} for n in (0, 1)]
    size = (lambda mib: {"value": mib, "unit": "MB"}) if is_new else "{} MB".format
    memory = [{"gpu": 1, "mem_usage": {"total_vram": size(64), "used_vram": size(24)}}]
    memory[0]["usage"] = {"gfx_activity": {"value": 42, "unit": "%"} if is_new else "42 %"}
    process = {"pid": 7, "memory_usage": {"vram_mem": {"value": 900, "unit": "B"}}}
    idle = {"gpu": 0, "process_list": [{"process_info": "No running processes detected"}]}
    answers = {
        "process": [idle, {"gpu": 1, "process_list": [{"process_info": process}]}],
        "list": listed,
        "list -e": [
            g | {"hip_id": g["gpu"], "hip_uuid": f"GPU-{g['gpu'] + 1:016x}"} for g in listed
        ],
        "static --asic": [{"gpu": n, "asic": {"market_name": "MI300X"}} for n in (0, 1)],
        "metric --mem-usage --usage": {"gpu_data": memory} if is_new else memory,
    }
    if not is_new:
        answers["list -e"] = {"error": "No such option.", "code": -2}
    lines = [f"'{ask} --json') echo '{json.dumps(said)}';;" for ask, said in answers.items()]
    tool = smi.tool.rename(smi.tool.with_name("amd-smi"))
    tool.write_text("\n".join(["#!/bin/sh", 'case "$*" in', *lines, "esac"]))
    cards = cards_of(smi)
    assert [(card.key, card.kind) for card in cards] == [(key, "MI300X") for key in keys]
    assert cards[1].env["ROCR_VISIBLE_DEVICES"] == ("GPU-0000000000000002" if is_new else "1")
    assert read_usage(cards, environ_of(smi)) == {
        "1": CardUsage(64 << 20, 40 << 20, 0.42, {7: 900})
    }
