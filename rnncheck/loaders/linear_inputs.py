"""Inputs files that define a whole linear layer. Their arrays' names and shapes say which cell it is."""

from collections.abc import Sequence

from rnncheck import catalog
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import CellFactory
from rnncheck.loaders import recording
from rnncheck.loaders.contents import Contents, listing


def _factories() -> dict[str, CellFactory]:
    """The built-in cells that an inputs file can define."""
    factories = {name: catalog.load(entry) for name, entry in catalog.CELLS.items()}
    return {name: factory for name, factory in factories.items() if factory.arrays}


def _keys(contents: Contents, factory: CellFactory) -> dict[str, str]:
    """The file's key for each of the cell's arrays that it holds."""
    keys = {key.strip().lower().removeprefix("inputs.").removeprefix("x."): key for key in contents.tensors}
    return {name: keys[name.lower()] for name in factory.arrays if name.lower() in keys}


def linear_feeds(contents: Contents) -> dict[str, Contents]:
    """Each set of such inputs in a recording or a file, by its layer. The last array may be missing."""
    return {
        name: feed
        for name, feed in recording.feeds(contents).items()
        if any(_keys(feed, factory).keys() >= set(factory.arrays[:-1]) for factory in _factories().values())
    }


def linear_network(contents: Contents, module: str | None, cells: Sequence[str] | None) -> Network | None:
    """The recurrence of the layer called `module`, or of the only one. None if another kind is meant."""
    feeds = linear_feeds(contents)
    if not recording.is_recorded(contents):
        is_asked_for = cells and set(cells) <= _factories().keys()
        is_meant = is_asked_for or (feeds and (not cells or _factories().keys() & set(cells)))
        return network_for(contents, "", cells) if is_meant else None
    if not feeds:
        return None
    names = list(recording.feeds(contents))
    if module is None and len(names) > 1:
        raise contents.error(
            f"it holds {len(names)} layers: {listing(names)}. Pick one with --module, or all."
        )
    name = names[0] if module is None else contents.choose("layer", names, module)
    return network_for(feeds[name], name, cells) if name in feeds else None


def network_for(contents: Contents, name: str, cells: Sequence[str] | None = None) -> Network:
    """The network that the arrays call for, whose cell must be among `cells` if any are given."""
    factories = _factories()

    def fit(cell: str) -> tuple[bool, int, bool]:
        found = len(_keys(contents, factories[cell]))
        return found == len(factories[cell].arrays), found, cell in (cells or ())

    cell = max(factories, key=fit)
    factory, keys = factories[cell], _keys(contents, factories[cell])
    if missing := [array for array in factory.arrays if array not in keys]:
        raise contents.error(
            f"no array is called {listing(missing)}. {cell} takes {listing(factory.arrays)}. "
            f"{contents.overview()}"
        )
    arrays = {array: contents.values(key) for array, key in keys.items()}
    if "chunk_size" in contents.tensors:
        arrays["chunk_size"] = contents.values("chunk_size")
    with contents.named_in_errors():
        layer = factory.from_arrays(arrays)
    if cells and layer.recurrence.name not in cells:
        held = listing(f"{array} {list(values.shape)}" for array, values in arrays.items())
        raise contents.error(
            f"it holds {held}, so these are inputs of {layer.recurrence.name}, not of {listing(cells)}. "
            "Leave --cells out."
        )
    return Network((layer,), name=name)
