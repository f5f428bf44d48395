"""The routes of each screen."""

from sandfleet.console.screens import fleet, pools, templates

SCREENS = [
    pools.routes,
    templates.routes,
    fleet.routes,
]
