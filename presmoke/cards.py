"""Turn presmoke's logical card ids into the physical ones of a run."""

from collections.abc import Mapping
from pathlib import Path

from npuflow.devices.discovery import Found, find_cards, presmoke_arch
from npuflow.devices.vendor_tool import ask
from npuflow.presmoke.options import PresmokeOptions
from npuflow.presmoke.variables import CardRequest
from npuflow.sources.presmoke.host import cann_environment
from npuflow.sources.presmoke.options import CASES
from npuflow.sources.presmoke.special_cases import BUILD_USES_CARD
from npuflow.suites.errors import NpuflowError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify
from npuflow.suites.quantities import split_ids


@frozen()
class Cards:
    main: tuple[str, ...]
    retry: tuple[str, ...]
    logical: Mapping[str, str]
    """By physical id, as the other two are."""
    smi_environ: Mapping[str, str] | None = None
    """None unless they are Ascend cards."""

    def snapshot(self) -> str:
        """What `npu-smi info` says now."""
        try:
            return ask("npu-smi", "info", environ=self.smi_environ).text if self.smi_environ else ""
        except NpuflowError as error:
            return str(error)


def choose_cards(
    root: Path, options: PresmokeOptions, request: CardRequest, notify: Notify
) -> Cards:
    physical = split_ids(options.cards)
    only_builds = options.stages == "build"
    builds_need_one = any((root / CASES / name).exists() for name in BUILD_USES_CARD)
    needs_none = "npu" not in (split_ids(options.modes) or ()) or (
        only_builds and not builds_need_one
    )
    as_typed = tuple(physical or request.cards or [request.primary])
    only_named = Cards(as_typed, (), {card: card for card in as_typed})
    if needs_none or (options.dry_run and (physical or request.cards)):
        return only_named
    try:
        return _find(options, request, cann_environment(root), notify)
    except NpuflowError:
        if options.dry_run or only_builds:  # the run says so, if it does need a card
            return only_named
        raise


def _find(
    options: PresmokeOptions, request: CardRequest, environ: Mapping[str, str], notify: Notify
) -> Cards:
    def find(ids: list[str] | None, logical: bool = True) -> Found:
        return find_cards(
            options.device, ids, variable=options.card_variable, environ=environ, logical=logical
        )

    physical = split_ids(options.cards)
    found = find(request.cards) if physical is None else find(physical, logical=False)
    if found.device == "host" and physical is None and request.cards is None:
        found = find([request.primary])
    if (arch := presmoke_arch(found.cards)) and arch != options.arch:
        notify(f"The cases are built for {options.arch}, but these cards are {arch}. Set ARCH.")
    retry = find(list(dict.fromkeys(request.retry))).cards if request.retry else ()
    by_logical = {card.logical_id: card.id for card in retry}
    return Cards(
        main=tuple(card.id for card in found.cards),
        retry=tuple(by_logical[card] for card in request.retry),
        logical={card.id: card.logical_id for card in (*found.cards, *retry)},
        smi_environ=environ if found.device == "ascend" and not options.dry_run else None,
    )
