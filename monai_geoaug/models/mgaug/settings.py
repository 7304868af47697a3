"""How MGAug's networks are sized and trained."""

from dataclasses import dataclass

from monai_geoaug.checks import check_numbers

MOST_STEPS, MOST_MODES, MOST_WIDTH = 10**7, 1000, 4096


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The optimiser's defaults are the paper's (Hossain and Zhang, section IV-B).

    Attributes:
        steps: Adam steps for each template's network. Zero keeps the warm start from the registered momenta.
        batch_size: scans a step, over all processes together.
        learning_rate: where the cosine schedule starts.
        noise: lambda of equation 11, for intensities on [0, 1].
        latent_size: the most dimensions of x. It has no more than half as many as there are scans.
        epsilon_size: the dimensions of epsilon.
        hidden_size: the width of each hidden layer.
        max_modes: the most modes that ``num_modes="auto"`` tries.

    Raises:
        ValueError: a setting is out of range.

    Example::

        MGAug.fit(train_files, training=TrainingSettings(steps=500))
    """

    steps: int = 200
    batch_size: int = 16
    learning_rate: float = 1e-3
    noise: float = 0.02
    latent_size: int = 16
    epsilon_size: int = 4
    hidden_size: int = 32
    max_modes: int = 10

    def __post_init__(self) -> None:
        # The cohort's size caps the last three, so a large number is a way to say "all".
        counts = {
            "steps": (0, MOST_STEPS),
            **dict.fromkeys(("epsilon_size", "hidden_size"), (1, MOST_WIDTH)),
            **dict.fromkeys(("batch_size", "latent_size", "max_modes"), (1, 10**6)),
        }
        check_numbers(self, counts=counts, positive=("learning_rate", "noise"))
