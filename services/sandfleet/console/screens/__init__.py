"""The routes of each screen."""

from sandfleet.console.screens import overview

SCREENS = [
    overview.routes,
]
