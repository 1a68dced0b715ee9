"""`auto` on real ranks. Which candidate wins depends on the machine, so no test expects one."""

import pytest
from parameterized import parameterized

from accelerate.comm_hooks.features.auto.candidates import CANDIDATES

from ...config.setups import ON_CPUS, interview
from ...ranks import (
    TWO_BY_TWO,
    counts_bytes,
    messages,
    on_ranks,
)
from ...runtime.checks import check_traffic, said_on_an_unknown_device
from ...training import fields_for, prepared_mlp, the_same_everywhere, train, trained_weights
from .searching import check_ranks_settle_together, search


@parameterized.expand([({},), ({"allow_int2": True},)])
def test_all_ranks_settle_together_within_30_steps(options):
    check_ranks_settle_together(options)


def resume(saved):
    accelerator, model, optimizer = prepared_mlp(fields_for("auto", pinned=False))
    with messages() as said:
        optimizer.load_state_dict(saved)
        train(accelerator, model, optimizer, range(4))
    return accelerator.comm_stats()["auto_bits"], said


def test_a_resume_searches_again_only_on_another_world_size():
    _, bits, _, saved = on_ranks(search, {})[0]
    assert on_ranks(resume, saved)[0] == (bits[-1], [])
    searching, (warning,) = on_ranks(resume, saved, size=3)[0]
    assert searching == 0 and "searches again" in warning


@parameterized.expand(CANDIDATES)
def test_a_pin_is_that_hook(name):
    choices = (fields_for("auto", options={"pin": name}), fields_for(name))
    the_same_everywhere([on_ranks(trained_weights, fields)[0] for fields in choices])


@counts_bytes
@pytest.mark.parametrize("pin, bits_within, bits_between", [("int4", 8.15 + 2 * 4.2, 4.2), ("no", 48, 48)])
def test_within_node_applies_to_every_candidate_but_the_exact_one(pin, bits_within, bits_between):
    check_traffic(
        TWO_BY_TWO, fields_for("auto", options={"pin": pin, "within_node": "int8"}), bits_within, bits_between
    )


def test_it_warns_of_a_device_that_it_cannot_time():
    assert "cannot time" in on_ranks(said_on_an_unknown_device, "auto", "runtime.clock")[0]


def test_the_wizard_offers_it_first(tmp_path):
    section, _ = interview(tmp_path, ON_CPUS, ("communication hook?", "yes"))
    assert section["ddp_comm_hook"] == "auto"
