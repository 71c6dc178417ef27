"""What a model can be asked for. A server lists this, whether or not the model is loaded."""

from dataclasses import dataclass

from .checked import PoolingInfo
from .intake import Intake


@dataclass(frozen=True, kw_only=True)
class Abilities:
    max_model_len: int
    capacity: int  # the longest sequence that the cache holds
    generates: bool
    has_template: bool
    takes_images: bool
    pooling: PoolingInfo

    @classmethod
    def of(cls, intake: Intake) -> "Abilities":
        return cls(
            max_model_len=intake.info.max_model_len,
            capacity=intake.info.capacity,
            generates=intake.info.generates,
            has_template=intake.template.present,
            takes_images=bool(intake.prompts.images),
            pooling=intake.info.pooling,
        )

    @property
    def tasks(self) -> list[str]:
        pooling, pools = self.pooling, not self.pooling.modules.obstacle
        tasks = {
            "generate": self.generates,
            "chat": self.generates and self.has_template,
            **{str(task): pools for task in pooling.tasks},
            "rerank": pools and len(pooling.labels) <= 1 and pooling.rows != "all",
        }
        return [task for task, is_offered in tasks.items() if is_offered]
