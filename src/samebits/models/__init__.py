"""The model families. Each lineage has one file, which imports no other family."""

import logging
from collections.abc import Callable

from ..checkpoints.config.architecture import GENERATING_HEADS, parse_class, read_architecture
from ..checkpoints.config.settings import Settings
from ..layers.model import Model, Tower
from ..weights.reader import Weights
from .bert import Bert, DistilBert, MpNet, Roberta
from .deepseek import DeepseekV3, DeepseekV32, Glm4MoeLite
from .deepseek4 import DeepseekV4
from .dory import Dory
from .gemma import Gemma2, Gemma3, Gemma3Tower
from .gemma4 import Gemma4
from .glm4 import Glm4Moe
from .glm5 import Glm5Next
from .gpt2 import Gpt2
from .gpt_oss import GptOss
from .granite import Granite, GraniteHybrid, GraniteMoe
from .hrm import HrmText
from .huginn import Huginn
from .idefics3 import Idefics3, Idefics3Tower
from .inkling import Inkling2Loop
from .kimi import KimiLinear
from .lfm2 import Lfm2, Lfm2Moe
from .llama import Llama
from .minimax import MiniMaxM2
from .mistral import Mistral, Mixtral
from .modernbert import ModernBert
from .nanbeige import Nanbeige
from .nemotron import NemotronH
from .olmo import Olmo2, Olmo3
from .ouro import Ouro
from .phi3 import Phi3
from .qwen2 import Qwen2
from .qwen3 import Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe
from .qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from .qwen4 import Qwen4, Qwen4Moe
from .qwen_vision import Qwen3VlTower, QwenTower
from .smollm3 import SmolLm3

log = logging.getLogger(__name__)

Family = Callable[[Settings, Weights], Model]
# By architecture and model_type.
FAMILIES: dict[tuple[str, str], Family] = {
    ("LlamaForCausalLM", "llama"): Llama,
    ("MistralForCausalLM", "mistral"): Mistral,
    ("MinistralForCausalLM", "ministral"): Mistral,
    ("MixtralForCausalLM", "mixtral"): Mixtral,
    ("Qwen2ForCausalLM", "qwen2"): Qwen2,
    ("Qwen3ForCausalLM", "qwen3"): Qwen3,
    ("Qwen3MoeForCausalLM", "qwen3_moe"): Qwen3Moe,
    ("Qwen3VLForConditionalGeneration", "qwen3_vl"): Qwen3Vl,
    ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe"): Qwen3VlMoe,
    ("Qwen3NextForCausalLM", "qwen3_next"): Qwen3Next,
    ("Qwen3_5ForCausalLM", "qwen3_5_text"): Qwen35,
    ("Qwen3_5ForConditionalGeneration", "qwen3_5"): Qwen35,
    ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"): Qwen35Moe,
    ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"): Qwen35Moe,
    ("Qwen4ForCausalLM", "qwen4_text"): Qwen4,
    ("Qwen4ForConditionalGeneration", "qwen4"): Qwen4,
    ("Qwen4MoeForCausalLM", "qwen4_moe_text"): Qwen4Moe,
    ("Qwen4MoeForConditionalGeneration", "qwen4_moe"): Qwen4Moe,
    ("Qwen4ExpForCausalLM", "qwen4_exp_text"): Qwen4Moe,
    ("Qwen4ExpForConditionalGeneration", "qwen4_exp"): Qwen4Moe,
    ("DeepseekV3ForCausalLM", "deepseek_v3"): DeepseekV3,
    ("DeepseekV32ForCausalLM", "deepseek_v32"): DeepseekV32,
    ("DeepseekV4ForCausalLM", "deepseek_v4"): DeepseekV4,
    ("Glm4MoeForCausalLM", "glm4_moe"): Glm4Moe,
    ("Glm4MoeLiteForCausalLM", "glm4_moe_lite"): Glm4MoeLite,
    ("Glm5NextForConditionalGeneration", "glm5_next"): Glm5Next,
    ("KimiLinearForCausalLM", "kimi_linear"): KimiLinear,
    ("MiniMaxM2ForCausalLM", "minimax_m2"): MiniMaxM2,
    ("NemotronHForCausalLM", "nemotron_h"): NemotronH,
    ("GraniteForCausalLM", "granite"): Granite,
    ("GraniteMoeForCausalLM", "granitemoe"): GraniteMoe,
    ("GraniteMoeSharedForCausalLM", "granitemoeshared"): GraniteMoe,
    ("GraniteMoeHybridForCausalLM", "granitemoehybrid"): GraniteHybrid,
    ("Lfm2ForCausalLM", "lfm2"): Lfm2,
    ("Lfm2MoeForCausalLM", "lfm2_moe"): Lfm2Moe,
    ("Gemma2ForCausalLM", "gemma2"): Gemma2,
    ("Gemma3ForCausalLM", "gemma3_text"): Gemma3,
    ("Gemma3ForConditionalGeneration", "gemma3"): Gemma3,
    ("Gemma4ForCausalLM", "gemma4_text"): Gemma4,
    ("Gemma4ForConditionalGeneration", "gemma4"): Gemma4,
    ("Gemma4UnifiedForCausalLM", "gemma4_unified_text"): Gemma4,
    ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified"): Gemma4,
    ("Phi3ForCausalLM", "phi3"): Phi3,
    ("Phi4MultimodalForCausalLM", "phi4_multimodal"): Phi3,
    ("Phi4MMForCausalLM", "phi4mm"): Phi3,
    ("SmolLM3ForCausalLM", "smollm3"): SmolLm3,
    ("Olmo2ForCausalLM", "olmo2"): Olmo2,
    ("Olmo3ForCausalLM", "olmo3"): Olmo3,
    ("GPT2LMHeadModel", "gpt2"): Gpt2,
    ("GptOssForCausalLM", "gpt_oss"): GptOss,
    ("NanbeigeForCausalLM", "nanbeige"): Nanbeige,
    ("OuroForCausalLM", "ouro"): Ouro,
    ("RavenForCausalLM", "huginn_raven"): Huginn,
    ("DoryForCausalLM", "dory"): Dory,
    ("HrmTextForCausalLM", "hrm_text"): HrmText,
    ("Inkling2LoopForCausalLM", "inkling2_loop_text"): Inkling2Loop,
    ("Inkling2LoopForConditionalGeneration", "inkling2_loop"): Inkling2Loop,
    ("Idefics3ForConditionalGeneration", "idefics3"): Idefics3,
    ("SmolVLMForConditionalGeneration", "smolvlm"): Idefics3,
    ("BertModel", "bert"): Bert,
    ("RobertaModel", "roberta"): Roberta,
    ("XLMRobertaModel", "xlm-roberta"): Roberta,
    ("MPNetModel", "mpnet"): MpNet,
    ("DistilBertModel", "distilbert"): DistilBert,
    ("ModernBertModel", "modernbert"): ModernBert,
}
# Image encoders by model_type. Each takes the whole config, and the width of the text model.
TOWERS: dict[str, Callable[[Settings, Weights, int], Tower]] = {
    "idefics3": Idefics3Tower,
    "smolvlm": Idefics3Tower,
    "gemma3": Gemma3Tower,
    "qwen3_vl": Qwen3VlTower,
    "qwen3_vl_moe": Qwen3VlTower,
    "qwen3_5": QwenTower,
    "qwen3_5_moe": QwenTower,
}


def find_family(config: Settings) -> Family:
    """The family of config.json's architecture, or else of its model_type, as in transformers."""
    named, kind = read_architecture(config), config.get("model_type")
    for (architecture, _), family in FAMILIES.items():
        if named.name == architecture:
            return family
    # Trainers' wrappers rename the class, but a class with an unknown head is another model.
    is_known = not named.name or named.head or named.is_bare_body_of(kind)
    for (architecture, model_type), family in FAMILIES.items():
        if kind == model_type and is_known:
            _refuse_own_code(config, architecture)
            if named.head in GENERATING_HEADS:
                log.warning("%r is run as %s, by its model_type", named.name, architecture)
            return family
    supported = ", ".join(architecture for architecture, _ in FAMILIES)
    raise ValueError(
        f"unknown architecture {named.name or kind!r} in config.json; supported: {supported}"
    )


def _refuse_own_code(config: Settings, architecture: str) -> None:
    """Refuse a checkpoint that maps its model to its own class, which may compute anything."""
    for auto_class, code in config.section("auto_map").values.items():
        mapped = parse_class(str(code).rpartition(".")[2])
        if auto_class.startswith("AutoModel") and mapped.body != parse_class(architecture).body:
            raise ValueError(
                f"auto_map in config.json names the checkpoint's own class {mapped.name}, and its "
                f"code is never run. If that class computes what {architecture} does, set "
                f'architectures to ["{architecture}"] in hf_overrides'
            )
