"""The process of one section: `python -m engine.bench.report.worker SECTION DEVICE FINDINGS`."""

import faulthandler
import json
import pkgutil
import sys
from contextlib import closing
from typing import Any

from engine.bench.report.scales import FULL, SMALL
from engine.bench.report.sections import SECTIONS
from engine.bench.report.supervisor import LAST_WORDS, NO_DEVICE
from engine.config import EngineConfig
from engine.devices.choice import open_device
from engine.errors import DegasError


def main(section: str, kind: Any, findings: str) -> int:
    faulthandler.enable()
    faulthandler.register(LAST_WORDS, chain=True)
    try:
        device = open_device(EngineConfig(section, kind))
    except DegasError as error:
        print(error, file=sys.stderr)
        return NO_DEVICE
    function = pkgutil.resolve_name(f"engine.bench.report.{SECTIONS[section].function}")
    with closing(device), open(findings, "a", buffering=1) as file:
        function(device, SMALL if device.kind == "cpu" else FULL, lambda found: print(json.dumps(found), file=file))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
