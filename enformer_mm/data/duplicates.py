"""Near-duplicate search by locality-sensitive hashing, without comparing every pair."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from enformer_mm.data.samples import Sample

MIN_SIMILARITY = 0.8
"""The minimum cosine similarity between two descriptors that counts as a near duplicate."""
_DCT_SIDE = 12
_BLACK_LEVEL = 4
_HASH_COUNT, _HASH_BITS, _NEIGHBOUR_COUNT = 32, 24, 8


def _compute_texture_vector(thumbnail: np.ndarray) -> np.ndarray:
    """Return a unit vector of the low-frequency DCT coefficients of `thumbnail`.

    Adjacent frames have similar vectors. The border, black regions and mean brightness are
    excluded, since unrelated frames share them too.
    """
    black_mask = cv2.dilate((thumbnail < _BLACK_LEVEL).view(np.uint8), np.ones((3, 3), np.uint8))
    thumbnail = cv2.inpaint(thumbnail, black_mask, 2, cv2.INPAINT_NS)
    spectrum = cv2.dct(thumbnail[8:40, 8:40].astype(np.float32))[:_DCT_SIDE, :_DCT_SIDE]
    vector = (spectrum * np.hypot(*np.ogrid[:_DCT_SIDE, :_DCT_SIDE])).astype(np.float32).ravel()
    return vector / max(float(np.linalg.norm(vector)), 1.0)


def compute_descriptor(thumbnail: np.ndarray) -> bytes:
    """Return the texture vector of `thumbnail` as float16 bytes, for `Sample.descriptor`."""
    return _compute_texture_vector(thumbnail).astype(np.float16).tobytes()


def decode_descriptors(samples: Sequence[Sample]) -> np.ndarray:
    """Return the descriptors of scanned `samples` as an (N, 144) float32 array."""
    values = np.frombuffer(b"".join(sample.descriptor for sample in samples), np.float16)
    return values.reshape(len(samples), _DCT_SIDE**2).astype(np.float32)


def link_near_duplicates(samples: Sequence[Sample]) -> Iterator[tuple[Sample, Sample]]:
    """Yield union-find edges, as pairs of `samples`, that span each near-duplicate cluster.

    There are fewer pairs than samples, and the clusters do not depend on the order of `samples`.
    Samples without a descriptor are skipped, and each digest is represented by one sample.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    by_digest = {sample.digest: sample for sample in samples if sample.descriptor}
    unique_samples = [by_digest[digest] for digest in sorted(by_digest)]
    count = len(unique_samples)
    clusters = np.arange(count)
    for first, second, similarity in _compare_neighbours(decode_descriptors(unique_samples)):
        is_link = (similarity > MIN_SIMILARITY) & (clusters[first] != clusters[second])
        if is_link.any():
            edges = clusters[first[is_link]], clusters[second[is_link]]
            graph = coo_array((similarity[is_link], edges), shape=(count, count))
            clusters = connected_components(graph, directed=False)[1][clusters]
    representatives: dict[int, Sample] = {}
    for sample, cluster in zip(unique_samples, clusters.tolist(), strict=True):
        if (representative := representatives.setdefault(cluster, sample)) is not sample:
            yield representative, sample


def find_near_duplicates(
    descriptors: np.ndarray, locations: Sequence[str]
) -> list[tuple[int, int, float]]:
    """Return (i, j, similarity) for near-duplicate `descriptors`, by descending similarity.

    Each descriptor is paired with its nearest neighbour in each of `locations`.
    """
    names, location_index = np.unique(locations, return_inverse=True)
    max_similarity = np.full((len(descriptors), len(names)), MIN_SIMILARITY, np.float32)
    nearest_indices = np.full(max_similarity.shape, -1)
    for first, second, similarity in _compare_neighbours(descriptors):
        for query, other in ((first, second), (second, first)):
            is_closer = similarity > max_similarity[query, location_index[other]]
            cells = query[is_closer], location_index[other[is_closer]]
            max_similarity[cells], nearest_indices[cells] = similarity[is_closer], other[is_closer]
    pairs = {
        (min(i, int(nearest_indices[i, p])), max(i, int(nearest_indices[i, p]))): float(
            max_similarity[i, p]
        )
        for i, p in np.argwhere(nearest_indices >= 0).tolist()
    }
    return sorted(((i, j, value) for (i, j), value in pairs.items()), key=lambda match: -match[2])


def _compare_neighbours(descriptors: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield candidate pairs of `descriptors` as (first indices, second indices, similarities).

    The descriptors are sorted by a random-hyperplane hash (Charikar, 2002), `_HASH_COUNT` times.
    Each is compared with the next `_NEIGHBOUR_COUNT` in that order, by cosine similarity.
    """
    rng = np.random.default_rng(0)
    for _ in range(_HASH_COUNT):
        hash_bits = (
            descriptors @ rng.standard_normal((descriptors.shape[1], _HASH_BITS), np.float32) > 0
        )
        order = np.lexsort((rng.random(len(hash_bits)), hash_bits @ 2 ** np.arange(_HASH_BITS)))
        sorted_descriptors = descriptors[order]
        for offset in range(1, min(_NEIGHBOUR_COUNT + 1, len(order))):
            yield (
                order[:-offset],
                order[offset:],
                np.einsum("ij,ij->i", sorted_descriptors[:-offset], sorted_descriptors[offset:]),
            )
