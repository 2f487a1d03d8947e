"""What a stateful module knows, as plain values, so that its pickles name no internal class.

A record holds each weight's transforms, and says in which modules its originals are stored. Only
add to it, with a default for what earlier pickles lack.
"""

from typing import Any

from .._base.protocol import Peer
from .._weights.chain import Chain
from .._weights.deferred.acting import count_on_input
from .._weights.derive import Weight
from ._frames import Calls, ModuleState
from ._sites import Site

Record = dict[str, Any]


def as_record(part: ModuleState) -> Record:
    sites = {attribute: _site_record(site) for attribute, site in part.sites.items()}
    return {
        "tree": part.calls.token,
        "sites": sites,
        "is_root": part.is_root,
        "builds": part.builds,
        "read_buffers": part.read_buffers,
        "options": (part.calls.lazy, part.calls.generator),
    }


def _site_record(site: Site) -> Record:
    weight, chain = site.weight, site.weight.chain
    return {
        "place": (chain.name, chain.shape, chain.layout),
        "transforms": [link.transform for link in chain.links],
        "starts_from": chain.sources,
        "peers": list(map(tuple, chain.peers)),
        "flags": (
            weight.acting,
            weight.written,
            weight.is_buffer,
            weight.varying,
            weight.may_be_lazy,
        ),
        "owner": site.owner,
        "stores": site.stores,
        "sources": site.sources,
    }


def from_record(record: Record) -> ModuleState:
    # One list for the whole tree, in which its first module leaves the Calls.
    token = record["tree"]
    if not token:
        token.append(Calls(*record.get("options", ())))
    sites = {attribute: _site(each) for attribute, each in record["sites"].items()}
    return ModuleState(
        token[0], sites, record["is_root"], record["builds"], record.get("read_buffers", {})
    )


def _site(record: Record) -> Site:
    stores, sources, peers = record["stores"], record["sources"], record["peers"]
    name, shape, layout = record["place"]
    links, first = record["transforms"], record["starts_from"]
    chain = Chain(name, shape, layout, links, stores | sources, first, [Peer(*p) for p in peers])
    acting, *flags = record["flags"]
    acting = min(acting, count_on_input(chain))  # The class of a link may have changed since.
    return Site(Weight(chain, acting, *flags), record["owner"], stores, sources)
