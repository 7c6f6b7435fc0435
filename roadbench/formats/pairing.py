"""Pairing of prediction files with their ground truth, by tile id and in a common frame."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from roadbench.errors import FormatError, GraphError, format_truncated_list
from roadbench.formats.frame_detection import AS_IS, CHIP_PIXELS, SPACENET_TILE_PX, check_frame, parse_frame
from roadbench.formats.layouts import find_predictions
from roadbench.formats.map_alignment import GraphPair, MissingGeoreferenceError, Side
from roadbench.formats.raster import IMAGE_SUFFIXES, TIFF_SUFFIXES
from roadbench.formats.registry import LazyGraph, list_files_by_stem, list_lazy_graphs
from roadbench.formats.relation import CoordinateHints
from roadbench.formats.scaling import get_reading
from roadbench.formats.selection import check_options_apply, select_side_files
from roadbench.formats.source import GraphSource, PairOptions, ReadOptions
from roadbench.formats.tile_ids import match_tile_ids
from roadbench.formats.tile_loading import DatasetTruth, GraphLoader, TileFiles, TileLoader
from roadbench.graph import RoadGraph
from roadbench.graph.reading import measure_outside_footprint

logger = logging.getLogger("roadbench")


_MAX_SAMPLED_TILES = 16
_MAX_LISTED_NAMES = 6
_MAX_TILE_COORDINATE_M = 1.25 * SPACENET_TILE_PX
_CITY_PIXEL_SUFFIXES = (".graph", ".csv")
_IMAGE_DIRECTORY_NAMES = ("images", "PS-RGB", "RGB-PanSharpen", "PAN")
_IMAGE_SEARCH_PARENT_COUNT = 3


@dataclass(frozen=True)
class GroundTruth:
    """The test graphs of a dataset, with the metadata needed to align predictions with them.

    Attributes
    ----------
    graphs
        For each tile id, a picklable function that reads its graph.
    pixel_size_m
        The pixel size of the tiles.
    side_px
        The tile side, if all tiles are squares of the same size.
    origins_px
        For tiles that are windows of a city, the (x, y) of their top-left corner in the city's pixels.
    aliases
        An alternative id for each tile, used if no prediction matches a primary id.
    subset, notes
        As in `Splits`.
    unclipped_graphs
        The published graphs of the tiles whose entry in `graphs` may be clipped. Legacy protocols score these.
    """

    graphs: Mapping[str, GraphLoader]
    pixel_size_m: float = 1.0
    side_px: int | None = None
    origins_px: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    subset: bool = False
    notes: tuple[str, ...] = ()
    unclipped_graphs: Mapping[str, GraphLoader] = field(default_factory=dict)


@dataclass(frozen=True)
class Pairs:
    """Truths and proposals, matched by tile id.

    Attributes
    ----------
    truths, proposals
        For each tile id, a picklable function that returns its graph. The graphs that `pair_files` sampled are
        cached; the others are read on each call. `proposals` omits tiles that have no prediction.
    unused
        The ids of predictions that match no truth.
    project
        The project whose output layout was detected, if any.
    frame
        The frame applied to the proposals.
    unclipped
        The same pairs with the dataset's unclipped truth, for legacy protocols; None if it has none.
    """

    truths: Mapping[str, GraphLoader]
    proposals: Mapping[str, GraphLoader]
    unused: list[str]
    project: str | None
    frame: str
    unclipped: "Pairs | None" = None


def pair_files(
    truth: Path | GroundTruth,
    proposal: Path,
    *,
    pixel_size_m: float | None = None,
    frame: str | None = None,
    images: Path | None = None,
    options: ReadOptions | PairOptions | None = None,
    hints: CoordinateHints | None = None,
) -> Pairs:
    """Match each tile with its prediction, and relate their coordinates by `relate_graphs`.

    Up to 16 tiles are read to check the coordinates. Their graphs are cached in the result.

    Parameters
    ----------
    truth
        A graph file, a directory of graph files, or a dataset's `GroundTruth`.
    proposal
        A graph file, a directory of graph files, or another project's output directory.
    pixel_size_m
        The pixel size of files that state no scale. Defaults to that of the other side or the dataset, or to 1.
    frame
        The frame of the predictions. By default it is inferred from their layout and checked against the truth.
    images
        A directory of GeoTIFFs, or a single one, that define the tiles' pixels and bounds.
        By default, directories near `truth` are searched if only one side is in map coordinates.
    options
        The selection of roads in the files: for both sides, or by side.
    hints
        What the protocols define about the scale of files.

    Returns
    -------
    Pairs
        A loader for each truth and each matched proposal.

    Raises
    ------
    FormatError
        If a file is invalid, no tile is matched, or the predictions appear to be in another frame.
    GraphError
        If the coordinates of the two sides cannot be related.
    """
    parse_frame(frame or AS_IS)  # Reject an invalid frame before any I/O.
    options = options if isinstance(options, PairOptions) else PairOptions(options or ReadOptions())
    hints = replace(hints or CoordinateHints(), pixel_size_m=pixel_size_m, frame=frame)
    is_shared_directory = isinstance(truth, Path) and truth.resolve() == proposal.resolve()
    select_proposals = partial(select_side_files, "proposal", is_shared_directory)
    predictions = find_predictions(proposal, pixel_size_m, options.get_side_options("proposal"), select_proposals)
    truths: Mapping[str, LazyGraph | DatasetTruth]
    if isinstance(truth, GroundTruth):
        dataset, truth_files, matches = truth, {}, _match_dataset_tiles(truth, predictions.graphs)
        truths = {key: DatasetTruth(load, truth.pixel_size_m, truth.side_px) for key, load in truth.graphs.items()}
    else:
        dataset, select_truths = GroundTruth({}), partial(select_side_files, "truth", is_shared_directory)
        truths = truth_files = list_lazy_graphs(truth, pixel_size_m, options.get_side_options("truth"), select_truths)
        matches = _match_file_tiles(truth, truth_files, proposal, predictions.graphs)
    if truths and not matches:
        raise FormatError(
            f"No prediction in {proposal} matches a tile by name. The truth has {_format_names(truths)}; the "
            f"predictions have {_format_names(predictions.graphs)}. Check the path, or rename the files."
        )
    check_options_apply(options, truth_files.values(), predictions.graphs.values())

    tiles = {}
    for tile_id, truth_loader in truths.items():
        prediction, tile_hints = predictions.graphs[matches[tile_id]] if tile_id in matches else None, hints
        origin_px = dataset.origins_px.get(tile_id)
        if origin_px and dataset.side_px and prediction and prediction.path.suffix.lower() in _CITY_PIXEL_SUFFIXES:
            tile_hints = replace(hints, city_window_px=(*origin_px, dataset.side_px))
        tiles[tile_id] = TileFiles(truth_loader, prediction, tile_hints)
    sampled_ids = list(matches)[:: len(matches) // _MAX_SAMPLED_TILES + 1]
    sides = {tile_id: tiles[tile_id].read_sides() for tile_id in sampled_ids}
    if any(proposal_source.is_8_bit_probability for _, proposal_source in sides.values()):
        tiles = {tile_id: _mark_as_probabilities(files) for tile_id, files in tiles.items()}
        for tile_id, (truth_side, proposal_source) in sides.items():
            if not proposal_source.is_8_bit_probability and (prediction := tiles[tile_id].proposal):
                sides[tile_id] = truth_side, prediction.read_source()
    samples = _relate_samples(tiles, sides, truth if isinstance(truth, Path) else None, images)

    layout_frame = AS_IS
    if dataset.side_px == SPACENET_TILE_PX and frame is None and images is None:
        proposals = [graph for _, graph in samples.values()]
        layout_frame = _select_layout_frame(predictions.spacenet_frame, proposals)
    if frame is None:
        check_frame(list(samples.values()), layout_frame, dataset.side_px)
    if predictions.project or (frame or layout_frame) != AS_IS:
        logger.info(
            "Reading %s's files in the frame %s.", predictions.project or "the prediction", frame or layout_frame
        )

    def build_pairs(truth_overrides: Mapping[str, GraphLoader], clipped_ids: Iterable[str] = ()) -> Pairs:
        loaders, clipped_ids = {}, set(clipped_ids)
        for tile_id, files in tiles.items():
            files = replace(files, layout_frame=layout_frame, clips_proposal=tile_id in clipped_ids)
            if tile_id in truth_overrides:
                tile_truth = DatasetTruth(truth_overrides[tile_id], dataset.pixel_size_m, dataset.side_px)
                loaders[tile_id] = TileLoader(replace(files, truth=tile_truth))
            elif tile_id in samples:
                graphs = samples[tile_id] if files == tiles[tile_id] else files.relate_sides(*sides[tile_id])
                loaders[tile_id] = TileLoader(files, graphs, is_cached=True)
            else:
                loaders[tile_id] = TileLoader(files)
        return Pairs(
            {tile_id: partial(loader.load_side, 0) for tile_id, loader in loaders.items()},
            {tile_id: partial(loaders[tile_id].load_side, 1) for tile_id in matches},
            sorted(predictions.graphs.keys() - set(matches.values())),
            predictions.project,
            frame or layout_frame,
        )

    unclipped_pairs = build_pairs(dataset.unclipped_graphs) if dataset.unclipped_graphs else None
    return replace(build_pairs({}, dataset.unclipped_graphs), unclipped=unclipped_pairs)


def _mark_as_probabilities(files: TileFiles) -> TileFiles:
    """Read the proposal as one of a set of 8-bit probability maps. Alone, a faint one can look like a 0/1 mask."""
    if files.proposal is None:
        return files
    options = replace(files.proposal.options or ReadOptions(), is_8_bit_probability=True)
    return replace(files, proposal=replace(files.proposal, options=options))


def _select_layout_frame(frame: str, proposals: list[RoadGraph]) -> str:
    """Return the `frame` that the layout implies on SpaceNet's tiles, unless the sampled `proposals` are not in it."""
    proposals = [graph for graph in proposals if not graph.is_empty]
    if proposals and all(get_reading(graph).is_position_stated for graph in proposals):
        return AS_IS
    # `write_csv` marks any graph as metres, including one that a program built in a chip's pixels.
    is_in_metres = any(get_reading(graph).is_scale_stated for graph in proposals) and all(
        graph.nodes.max() < _MAX_TILE_COORDINATE_M for graph in proposals
    )
    return AS_IS if frame == CHIP_PIXELS and is_in_metres else frame


def _relate_samples(
    tiles: dict[str, TileFiles], sides: Mapping[str, tuple[Side, GraphSource]], truth: Path | None, images: Path | None
) -> dict[str, GraphPair]:
    """Relate the sampled `sides`. If `images` is given or images are needed, add them to `tiles` first."""

    def relate_all() -> dict[str, GraphPair]:
        samples = {}
        for tile_id, pair in sides.items():
            try:
                samples[tile_id] = tiles[tile_id].relate_sides(*pair)
            except GraphError as error:
                raise type(error)(f"Tile {tile_id}: {error}") from error
        return samples

    tile_ids = [tile_id for tile_id, files in tiles.items() if files.proposal is not None]
    if images is not None:
        image_paths = list_given_images(images, tile_ids)
    else:
        try:
            samples = relate_all()
        except MissingGeoreferenceError:
            if truth is None or not (image_paths := _find_nearby_images(truth, tile_ids)):
                raise
        else:
            # Labels that lie beside their images are a dataset's tiles, whose bounds a prediction must not choose.
            is_clipped = measure_outside_footprint(get_reading(graph) for graph, _ in samples.values())["length_m"] > 0
            if not is_clipped or truth is None or not (image_paths := _find_nearby_images(truth, tile_ids)):
                return samples
    tiles.update({tile_id: replace(tiles[tile_id], image=path) for tile_id, path in image_paths.items()})
    return relate_all()


def _format_names(names: Iterable[str]) -> str:
    return format_truncated_list(map(repr, sorted(names)), _MAX_LISTED_NAMES) or "no graph file"


def _match_dataset_tiles(truth: GroundTruth, predictions: Mapping[str, LazyGraph]) -> dict[str, str]:
    """Map tile ids to prediction ids, by alias if no primary id matches."""
    matches = match_tile_ids(truth.graphs, predictions)
    if matches or not truth.aliases:
        return matches
    alias_matches = match_tile_ids(truth.aliases.values(), predictions)
    return {tile_id: alias_matches[alias] for tile_id, alias in truth.aliases.items() if alias in alias_matches}


def _match_file_tiles(
    truth: Path, truths: Mapping[str, LazyGraph], proposal: Path, predictions: Mapping[str, LazyGraph]
) -> dict[str, str]:
    """Map tile ids to prediction ids. Two single-tile files match regardless of their names."""
    if not truths:
        raise FormatError(f"There are no graphs in {truth}.")
    files = [(path, graphs) for path, graphs in ((truth, truths), (proposal, predictions)) if path.is_file()]
    if len(files) == 1 and any(graph.rows is None for graph in files[0][1].values()):
        raise FormatError(
            f"Only one of truth={truth} and proposal={proposal} is a directory. Pass two files or two directories."
        )
    # Only a table with a tile id column names its tile.
    has_unnamed_tile = any(
        key == path.stem or graph.rows is None for path, graphs in files for key, graph in graphs.items()
    )
    if len(files) == 2 and has_unnamed_tile and len(truths) == len(predictions) == 1:
        return dict(zip(truths, predictions, strict=True))
    return match_tile_ids(truths, predictions)


def list_given_images(images: Path, tile_ids: list[str]) -> dict[str, Path]:
    """Return the image of each tile from ``--images``."""
    if not images.exists():
        raise FormatError(f"--images {images} does not exist.")
    if not images.is_dir():
        if len(tile_ids) > 1:
            raise FormatError(f"--images {images} is one file, but there are {len(tile_ids)} tiles. Pass a directory.")
        return dict.fromkeys(tile_ids, images)
    files = list_files_by_stem(images, TIFF_SUFFIXES) or list_files_by_stem(images, IMAGE_SUFFIXES)
    matches = match_tile_ids(tile_ids, files)
    if missing_ids := [tile_id for tile_id in tile_ids if tile_id not in matches]:
        raise FormatError(
            f"--images {images} has no image for {_format_names(missing_ids)}; it has {_format_names(files)}."
        )
    return {tile_id: files[stem] for tile_id, stem in matches.items()}


def _find_nearby_images(truth: Path, tile_ids: list[str]) -> dict[str, Path]:
    """Return the GeoTIFF of each tile from a conventional directory near `truth`, or an empty dict."""
    search_roots = [truth, *truth.resolve().parents[:_IMAGE_SEARCH_PARENT_COUNT]]
    for directory in filter(Path.is_dir, (root / name for root in search_roots for name in _IMAGE_DIRECTORY_NAMES)):
        files = list_files_by_stem(directory, TIFF_SUFFIXES)
        if len(matches := match_tile_ids(tile_ids, files)) == len(tile_ids):
            logger.info("Taking the pixels and bounds of the tiles from the images in %s.", directory)
            return {tile_id: files[stem] for tile_id, stem in matches.items()}
    return {}
