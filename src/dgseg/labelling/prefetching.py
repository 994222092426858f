"""The order in which a project's background thread prepares features and embeddings."""

from collections.abc import Sequence

from dgseg.labelling.background import EmbeddingCache
from dgseg.labelling.live_model import LiveModel
from dgseg.labelling.sam import RegionModel

_FIRST_CANDIDATE_COUNT = 8
"""Once so many candidates are compared, SAM embeds the best of them."""


def prefetch_next(live: LiveModel, sam: EmbeddingCache[RegionModel], focus_ids: Sequence[str]) -> bool:
    """Do the most urgent piece of work, and return whether there was any. `focus_ids` come first."""

    def embed_next(image_ids: Sequence[str]) -> bool:
        return sam.state == "ready" and sam.compute_next(image_ids)

    if live.embeddings.compute_next(focus_ids) or embed_next(focus_ids):
        return True
    if live.probe_next([image_id for image_id, _ in live.list_training_images()]):
        return True
    live.refit(wait=False)
    candidate_ids = live.list_candidates(focus_ids)
    return (
        live.probe_next(candidate_ids[:_FIRST_CANDIDATE_COUNT])
        or embed_next(live.rank_candidates(focus_ids, wait=False)[:1])
        or live.probe_next(candidate_ids)
        or embed_next(live.rank_candidates(focus_ids, wait=False))
    )
