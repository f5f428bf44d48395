"""The routes of each screen."""

from sandfleet.console.screens import (
    batches,
    commands,
    files,
    fleet,
    pools,
    sandbox,
    sandboxes,
    templates,
    timeline,
)

SCREENS = [
    pools.routes,
    templates.routes,
    fleet.routes,
    sandboxes.routes,
    sandbox.routes,
    commands.routes,
    files.routes,
    timeline.routes,
    batches.routes,
]
