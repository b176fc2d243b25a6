"""`jaxmoai plan`."""

import argparse
import re
import sys
import textwrap
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

from jaxmoai.cli.flags import JOB, add_settings, entry, given_settings
from jaxmoai.cluster import Cluster
from jaxmoai.errors import JaxMoaiError, PlanError
from jaxmoai.job import Job
from jaxmoai.model import Tree
from jaxmoai.models.attention import has_cudnn
from jaxmoai.models.language_model import LanguageModel, build
from jaxmoai.pages import checked_page_path, plan_page, write_page
from jaxmoai.planner import questions
from jaxmoai.planner.difference import difference
from jaxmoai.planner.explain import WIDTH
from jaxmoai.planner.pins import Pins
from jaxmoai.planner.plan import Plan, load_plan
from jaxmoai.planner.recipe import training_recipe
from jaxmoai.planner.traced import Traced
from jaxmoai.training.assembly import cluster_of, model_and_shapes, pins_of
from jaxmoai.training.optimizer import make_optimizer
from jaxmoai.training.settings import DEFAULT_BATCH, Settings, from_names
from jaxmoai.training.task import token_count
from jaxmoai.units import format_seconds
from jaxmoai.verify import compile_report

_MOST_COUNTS = 64
_SUFFIXES = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}
_MOST_TOKENS = 10**21
# The flags that are about one plan.
_OF_ONE_PLAN = ("json", "html", "compile", "why_not", "diff", "least_nodes")
_wrapped = partial(textwrap.fill, width=WIDTH, break_on_hyphens=False)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, [name for name in (*JOB, "plan") if name != "nodes"])
    add = parser.add_argument_group("questions").add_argument
    add("--nodes", dest="counts", type=_counts, metavar="N[,N...]", help="use this many nodes, or compare several")
    add("--least-nodes", action="store_true", help="plan for the fewest nodes on which the step fits")
    add("--tokens", type=_tokens, metavar="N", help="forecast the time for this many, such as 300B or 1.4e12")
    add("--why-not", type=entry, action="append", metavar="NAME=VALUE", help="compare with the best plan with this pin")
    add("--diff", nargs="+", metavar="FILE", help="compare with a saved plan, or compare two saved plans")
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the saved form, which --plan reads")
    add("--html", nargs="?", const="plan.html", metavar="FILE", help="also write a page (default: %(const)s)")
    add("--compile", action="store_true", help="compile for absent devices, and show XLA's figures beside the forecast")


def run(arguments: argparse.Namespace) -> None:
    counts = arguments.counts or []
    given = given_settings(arguments) | ({"nodes": max(counts)} if counts else {})
    _check_flags(arguments, given)
    settings = from_names(Settings, given)
    others = [load_plan(path) for path in arguments.diff or ()]
    if len(others) == 2:
        print(difference(others[0], others[1], tuple(arguments.diff)))
        return
    page = None if arguments.html is None else checked_page_path(arguments.html)
    # With --json, standard output holds nothing else.
    say = partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    cluster, answers, notes, job = cluster_of(settings), [], [], None
    needs_model = arguments.compile or arguments.tokens or arguments.why_not
    if settings.plan and settings.mesh == settings.plan and given.keys() == {"plan", "mesh"} and not needs_model:
        plan, name, tokens_per_step = load_plan(settings.plan), settings.plan, None
    else:
        if settings.batch is None and not settings.plan and cluster.device_count > DEFAULT_BATCH:
            settings = replace(settings, batch=cluster.device_count)
            notes.append(f"This is for --batch {settings.batch}, one example a device, since none was given.")
        model, shapes = model_and_shapes(settings)
        traced, name, tokens_per_step = (
            Traced(model, make_optimizer(settings), shapes),
            settings.model,
            token_count(shapes),
        )
        wishes = pins_of(replace(settings, plan=None, pins=dict(arguments.why_not or ())))
        Pins.read(wishes)  # Refuses before the time is spent on a plan.
        keywords = pins_of(settings)
        saved, pins = keywords.pop("plan", None), Pins.read(keywords)
        if len(counts) > 1:
            outcomes = _plans_on(counts, traced, cluster, pins)
            largest = next(plan for plan in reversed(outcomes.values()) if isinstance(plan, Plan))
            notes += _with_its_own_attention(model, settings, shapes, largest)
            say("\n\n".join([questions.scaling(outcomes, tokens_per_step, arguments.tokens), *map(_wrapped, notes)]))
            return
        if arguments.least_nodes:
            saved, answer = questions.least_nodes(traced, cluster, pins)
            cluster, pins, answers = saved.cluster, Pins(), [answer]
        plan, estimate = traced.plan(cluster, pins, saved)
        answers += [questions.time_for(plan, tokens_per_step, arguments.tokens)] if arguments.tokens else []
        answers += [questions.why_not(traced, plan, wishes)] if wishes else []
        notes += _with_its_own_attention(model, settings, shapes, plan)
        job = Job(plan, traced.flat, traced.loss, training_recipe(estimate)) if arguments.compile else None
    answers += [difference(other, plan, (arguments.diff[0], "this plan")) for other in others]
    if page:
        write_page(page, plan_page(replace(plan, reasons=(*plan.reasons, *notes)), name, tokens_per_step))
        answers.append(f"Wrote {page}.")
    print(plan.to_json().rstrip() if arguments.json else plan.summary() if answers else plan.explain(), flush=True)
    for text in (*answers, *map(_wrapped, notes)):
        say(f"\n{text}")
    if job:
        say(f"\n{compile_report(job)}")


def _plans_on(counts: list[int], traced: Traced, cluster: Cluster, pins: Pins) -> dict[int, Plan | PlanError]:
    outcomes = {nodes: questions.plan_or_refusal(traced, cluster, pins, nodes) for nodes in counts}
    if not any(isinstance(outcome, Plan) for outcome in outcomes.values()):
        raise PlanError(f"None of these numbers of nodes will do. {outcomes[max(counts)]}")
    return outcomes


def _with_its_own_attention(model: Any, settings: Settings, shapes: Tree, plan: Plan) -> list[str]:
    """A note, if a built-in model would choose another attention on the cluster than it does on this machine."""
    on_nvidia = plan.cluster.platform == "cuda"
    if not isinstance(model, LanguageModel) or model.config.attention != "auto" or on_nvidia == has_cudnn():
        return []
    choice, name = ("cudnn", "cuDNN") if on_nvidia else ("xla", "XLA")
    try:
        there = Traced(build(replace(model.config, attention=choice)), make_optimizer(settings), shapes)
        seconds = there.plan(plan.cluster, Pins(), plan)[0].forecast.seconds
    except JaxMoaiError:
        return []
    text = (
        f"On {plan.cluster.name} this model would use {name}'s attention, which it does not on this machine. The "
        f"forecast for {plan.layout} is then {format_seconds(seconds)} a step, not "
        f"{format_seconds(plan.forecast.seconds)}. Add --size attention={choice} to plan for it."
    )
    return [text] if seconds != plan.forecast.seconds else []


def _check_flags(arguments: argparse.Namespace, given: dict[str, Any]) -> None:
    of_one = [f"--{name.replace('_', '-')}" for name in _OF_ONE_PLAN if getattr(arguments, name) not in (None, False)]
    is_scaling, files = len(arguments.counts or ()) > 1, len(arguments.diff or ())
    if is_scaling and of_one:
        raise JaxMoaiError(f"{of_one[0]} is about one plan, but --nodes lists several. Give one number of nodes.")
    if "plan" in given and (is_scaling or arguments.least_nodes):
        raise JaxMoaiError("A saved plan fixes the number of devices. Leave out --plan to plan for other numbers.")
    if files > 2 or (files == 2 and (given or arguments.tokens or of_one != ["--diff"])):
        raise JaxMoaiError("--diff takes one saved plan to compare with this one, or two and no other flag.")


def _counts(text: str) -> list[int]:
    # A zero in front tells of a thousands separator, as in 1,024.
    if not re.fullmatch(r"\s*[1-9][0-9]{0,6}\s*(,\s*[1-9][0-9]{0,6}\s*)*", text) or text.count(",") >= _MOST_COUNTS:
        raise argparse.ArgumentTypeError(
            f"give a whole number of 1 or more, or up to {_MOST_COUNTS} of them as in 8,16,32, not {text!r:.60}"
        )
    return sorted({int(count) for count in text.split(",")})


def _tokens(text: str) -> int:
    number = r"(?:[0-9]{1,3}(?:[,_][0-9]{3}){1,7}|[0-9]{1,22})(?:\.[0-9]{1,22})?(?:E\+?[0-9]{1,2})?"
    found = re.fullmatch(rf"({number})\s*([KMBGT]?)", text.strip().upper())
    count = Decimal(found[1].replace(",", "")).scaleb(_SUFFIXES[found[2]]) if found else 0
    if not 1 <= count <= _MOST_TOKENS:
        raise argparse.ArgumentTypeError(f"give a number from 1 to 1e21, such as 300B or 1.4e12, not {text!r:.60}")
    return int(count)
