"""The methods that attach SPC-Net's two modules to a `Segmenter` and train them."""

from torch import Tensor, nn

from dgseg.methods.protocol import Batch, Losses, Method, Probe, TrainerContext
from dgseg.methods.spcnet.clustering import PrototypeClassifier, SemanticClustering
from dgseg.methods.spcnet.projection import StyleProjection
from dgseg.methods.spcnet.settings import SemanticClusteringSettings, StyleProjectionSettings
from dgseg.models.heads import Outputs
from dgseg.models.segmenter import Segmenter


class ProjectionMethod(Method):
    part = "encoder"
    supports_cuda_graphs = True

    def __init__(self, settings: StyleProjectionSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        encoder, options = network.encoder, settings.model_dump(exclude={"sites"})
        self._projections = {
            name: StyleProjection(encoder.site(name).channels, domains, **options)
            for name in dict.fromkeys(settings.sites or list(encoder.sites)[:2] or ["s0"])
        }
        self.sites = nn.ModuleDict(self._projections)
        for name, site in self._projections.items():
            encoder.intercept(name, site)

    def observe(self, batch: Batch) -> None:
        for site in self._projections.values():
            site.observe(batch.domains)

    def after_step(self, trainer: TrainerContext, batch: Batch) -> None:
        for site in self._projections.values():
            site.update_bases()

    def curves(self) -> dict[str, Tensor]:
        return {
            f"largest style weight/{name}": site.compute_weights(site.styles).amax(1).mean()
            for name, site in self._projections.items()
            if site.styles is not None
        }

    def domain_axes(self, network: Segmenter) -> dict[Tensor, int]:
        return {tensor: 0 for site in self._projections.values() for tensor in site.bases.buffers()}

    def probe(self, network: Segmenter) -> Probe:
        first_site, *_ = self._projections.values()
        return Probe(style_layer=first_site, styles=first_site.bases.values[first_site.bases.usable])


class ClusteringMethod(Method):
    """Adds the embedding and the prototype classifier to the head, and computes the clustering losses."""

    supports_cuda_graphs = True

    def __init__(self, settings: SemanticClusteringSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        head = network.head
        clustering = SemanticClustering(head.width, network.classes, domains, **settings.model_dump())
        head.embed = nn.Sequential(head.embed, clustering.embedding)
        head.classifier = clustering.classifier

    def losses(self, trainer: TrainerContext, batch: Batch, outputs: Outputs) -> Losses:
        classifier, size = _get_classifier(trainer.network), outputs.embeddings.shape[-2:]
        totals = trainer.denominator(
            lambda full_batch: classifier.count_embeddings(full_batch.labels, full_batch.domains, size)
        )
        return classifier.compute_losses(outputs.embeddings, batch.labels, batch.domains, totals)

    def after_step(self, trainer: TrainerContext, batch: Batch) -> None:
        _get_classifier(trainer.network).update_bases(trainer.step / trainer.steps)

    def domain_axes(self, network: Segmenter) -> dict[Tensor, int]:
        return dict.fromkeys(_get_classifier(network).bases.buffers(), 1)

    def probe(self, network: Segmenter) -> Probe:
        bases = _get_classifier(network).bases
        return Probe(prototypes=bases.values[bases.usable], classes=bases.usable.nonzero()[:, 0])


def _get_classifier(network: Segmenter) -> PrototypeClassifier:
    classifier = network.head.classifier
    assert isinstance(classifier, PrototypeClassifier)
    return classifier
