"""The sound cards that a config names. Imports no numeric library."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from edge_asd.capture.child import get_hardware_name, normalize_device_name
from edge_asd.config.schema import MachineConfig

SHARED_MICROPHONE_REMEDY = "Give each machine its own close_channel or device, unless this is intended."


def get_device_name(device: str | None) -> str:
    """Return the canonical name for the config key `device`."""
    return normalize_device_name(device or "default")


def get_card_name(device: str | None) -> str:
    """Return the same name for a card's hw: and plughw: devices, of which only one can be open."""
    return get_hardware_name(get_device_name(device))


def group_by_device(machines: Iterable[MachineConfig]) -> dict[str, list[MachineConfig]]:
    """Return the machines of each device to open. A card is opened as plughw: if any machine asks for it."""
    machines_by_card = defaultdict(list)
    for machine in machines:
        machines_by_card[get_card_name(machine.device)].append(machine)
    return {
        max((get_device_name(machine.device) for machine in group), key=len): group
        for group in machines_by_card.values()
    }


def describe_shared_microphones(machines: Sequence[MachineConfig]) -> Iterator[str]:
    """Yield a warning for each pair of machines with one close microphone, as after copying an item."""
    for device, group in group_by_device(machines).items():
        for first, second in combinations(group, 2):
            if first.close_channel == second.close_channel:
                yield (
                    f"{first.id} and {second.id} both have device {device} and close_channel "
                    f"{first.close_channel}, so they score the same microphone, which is likely a mistake"
                )
