"""The `ovn-evpulse` provider for Octavia, which extends the installed OVN provider.

A *fabric member* has no logical port, and is in a network that the operator has mapped to a zone.
The `driver` refuses what cannot be honoured for such members, the `helper` leaves their checks to
evpulse in the `northbound` database, and the `agent` reports the results to Octavia.
"""

from importlib import metadata

# The provider overrides private methods, which may change with each major version.
SUPPORTED_MAJOR_VERSION = "11"


def require_supported(version: str) -> None:
    if version.partition(".")[0] != SUPPORTED_MAJOR_VERSION:
        raise ImportError(
            f"ovn-evpulse does not support ovn-octavia-provider {version}; "
            f"it needs version {SUPPORTED_MAJOR_VERSION}"
        )


# Here it comes before any import that another version would fail with no such message.
require_supported(metadata.version("ovn-octavia-provider"))
