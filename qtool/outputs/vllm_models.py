"""Lists vLLM 0.35's model classes and what they expect of an lm_head. `tests/consumers` checks this against vLLM."""

from qtool.model.structure.skeleton import Skeleton

_FOR_CAUSAL_LM = """
    AXK1 Afmoe AliceAI Apertus Arcee BailingMoe BailingMoeV2 BailingMoeV2_5 BailingMoeV3 Beam Bloom Cohere2
    Cohere2Moe Cohere Cwm DeciLM Deepseek DeepseekOCR2 DeepseekOCR DeepseekV2 DeepseekV32 DeepseekV3 DeepseekV41
    DeepseekV4 DeepseekVLV2 DomynEdge Dots3Note DotsOCR Ernie4_5 Ernie4_5_Moe Exaone4 Exaone ExaoneMoE ExaoneMoe
    Falcon FalconH1 FlexOlmo Flint GLM4V GPTBigCode GPTJ GPTNeoX Gemma2 Gemma3 Gemma3n Gemma4 Gemma Glm4 Glm4Moe
    Glm4MoeLite Glm5Next Glm GlmMoeDsa GptOss Granite GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared
    GraniteSWA HCXVisionV2 HYV3 HYV4Flash HYV4 HunYuanDenseV1 HunYuanMoEV1 HyperCLOVAX IQuestCoder IQuestLoopCoder
    Inkling InternLM2 InternLM3 Jais2 K2Horizon KimiLinear Kolibri1 Laguna Lfm2 Lfm2Moe Lfm3 Llama4 Llama
    LongcatFlash LongcatFlashNgram Mamba2 Mellum MiMo MiMoV2Flash MiMoV2 MiMoV2Omni MiniCPM3 MiniCPM5MoE MiniCPM
    MiniMaxM2 MiniMaxM3Sparse Ministral3 Mistral MistralLarge3 MistralLarge4 Mixtral ModernBertDecoder Molmo
    Moondream3 MoonshotKimia MuseGlimmer Nanbeige Nemotron NemotronH NemotronHPuzzle NemotronLabsDiffusion OPT Olmo2
    Olmo3 Olmo OlmoHybrid Olmoe Orion Ovis2_6 Ovis2_6_Moe PanguEmbedded PanguProMoEV2 PanguUltraMoE Phi3 Phi3V
    Phi4MM Phi PhiMoE Plamo3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe Qwen4Exp RadioMBartPrefix
    Ricursive Rnj1 SarvamMLA SeedOss SmolLM3 Solar StableLm Starcoder2 Step1 Step3Text Step3p5 Step5
    UnlimitedOCR2Text UnlimitedOCR VaultGemma Youtu Zamba2 Zaya
"""
_FOR_CONDITIONAL_GENERATION = """
    Aria AudioFlamingo3 Bagel BailingMoeV3VL Bee Blip2 Canary ChatGLM Cohere2Vision CohereAsr CohereCompass
    Cosmos3Edge Cosmos3 DeepseekV4 Eagle2_5_VL Emu3 Ernie4_5_VLMoe Exaone4_5_ FireRedASR2 FunASR FunAudioChat Gemma3
    Gemma3n Gemma4 Gemma4Unified Glm4v Glm4vMoe Glm5Next GlmAsr GlmOcr Granite4Vision GraniteDocling GraniteSpeech
    GraniteSpeechPlus HYV4FlashVL HYV4VL HunYuanVL Idefics3 Inkling2 Inkling2Loop Inkling InternS1 InternS1Pro
    InternS2Mobius InternS2Preview InternVL Isaac KananaV KimiK25 KimiK31 KimiK3 KimiVL Lfm2Vl Lfm3Audio Lfm3Omni
    Lfm3Vl LightOnOCR Llama4 Llava LlavaNext LlavaNextVideo LlavaOnevision2 LlavaOnevision MingV3ASR MiniCPMOcr
    MiniCPMV4_6 MiniCPMV4_7 MiniMaxM3Sparse Mistral3 Molmo2 MossTranscribeDiarize MuseGlimmer MuseSpark
    Nemotron3_5Transcribe Nemotron4 NemotronParse OmniASR OpenCUA PaddleOCRVL PaliGemma Pixtral QianfanOCR
    Qwen2Audio Qwen2VL Qwen2_5OmniThinker Qwen2_5_VL Qwen3ASR Qwen3OmniMoeThinker Qwen3VL Qwen3VLMoe Qwen3_5
    Qwen3_5Moe Qwen4Exp R SmolVLM Step3VL Step3p7 Step5 StepVL VibeVoiceAsr Voxtral Whisper
"""
_OTHERS = """
    Alpamayo2Super BertForMaskedLM BertForSequenceClassification BertForTokenClassification BertModel
    BertSpladeSparseEmbeddingModel BgeM3EmbeddingModel CLIPModel ChatGLMModel ClefFlashForJointSchema
    ClefOmniForJointSchema ColBERTJinaRobertaModel ColBERTLfm2Model ColBERTModernBertModel
    ColModernVBertForRetrieval ColPaliForRetrieval ColQwen3 ColQwen3_5 ColUltraVBertForRetrieval
    D3ForSequenceClassification DeepseekV3BidirectionalModel DiffusionGemmaForBlockDiffusion EmbeddingGemma2Model
    GPT2ForSequenceClassification GPT2LMHeadModel Gemma2Model Gemma3TextModel GteForSequenceClassification GteModel
    GteNewForSequenceClassification GteNewModel H2OVLChatModel HF_ColBERT HfMoondream InternLM2ForRewardModel
    InternVLChatModel JinaForRanking JinaVLForRanking Lfm2BidirectionalModel
    LlamaBidirectionalForSequenceClassification LlamaBidirectionalModel LlamaModel
    LlamaNemotronVLForSequenceClassification LlamaNemotronVLModel Llama_Nemotron_Nano_VL MiDashengLMModel MiniCPMO
    MiniCPMV MistralModel ModernBertForSequenceClassification ModernBertForTokenClassification ModernBertModel
    ModernVBertModel MossAudioModel NVLM_D NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2
    NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3 NemotronLabsDiffusionModel NomicBertModel
    OpenAIPrivacyFilterForTokenClassification OpenVLAForActionPrediction OpsColQwen3Model Ovis Ovis2_5
    Phi4ForCausalLMV Qwen2ForProcessRewardModel Qwen2ForRewardModel Qwen2Model
    Qwen3ASRForcedAlignerForTokenClassification Qwen3ASRRealtimeGeneration Qwen3VLNemotronEmbedModel
    Qwen3_5ForSlotDecision RobertaForMaskedLM RobertaForSequenceClassification RobertaForTokenClassification
    RobertaModel ShieldGemma2ForImageClassification SiglipModel SkyworkR1VChatModel Terratorch UltraVBertModel
    UltravoxModel VoxtralRealtimeGeneration VoyageQwen3BidirectionalEmbedModel XLMRobertaForSequenceClassification
    XLMRobertaForTokenClassification XLMRobertaModel
"""
ARCHITECTURES = frozenset(
    [
        *(f"{stem}ForCausalLM" for stem in _FOR_CAUSAL_LM.split()),
        *(f"{stem}ForConditionalGeneration" for stem in _FOR_CONDITIONAL_GENERATION.split()),
        *_OTHERS.split(),
    ]
)
_WITHOUT_A_HEAD = "Cohere Cohere2 Cohere2Moe Gemma2 Gemma3n"
"""The vLLM classes that compute logits from the embedding, whatever the config says about tying."""
_NEVER_TIED = """
    Afmoe AliceAI BailingMoeV2_5 BailingMoeV3 Beam Deepseek DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 Flint
    Glm4Moe Glm4MoeLite Glm5Next GlmMoeDsa GptOss Inkling KimiLinear LongcatFlash MiMoV2 MiMoV2Flash MiniMaxM2
    MuseGlimmer NemotronH PhiMoE Qwen3Next Qwen4Exp Step3Text Step3p5
"""


def class_objection(skeleton: Skeleton) -> str | None:
    """Returns why vLLM has no class that takes this model's tensors, if it has none."""
    name = type(skeleton.model).__name__
    # vLLM makes a classifier or an embedder from the language model of the same name.
    stem = name.removesuffix("ForSequenceClassification").removesuffix("Model").removesuffix("ForCausalLM")
    if name not in ARCHITECTURES and f"{stem}ForCausalLM" not in ARCHITECTURES:
        return f"vLLM has no {name}"
    if not skeleton.continues_text:
        return None
    stem = stem.removesuffix("ForConditionalGeneration")
    is_tied = f"{skeleton.name_of(skeleton.model.get_output_embeddings())}.weight" in skeleton.tied_keys
    if not is_tied and stem in _WITHOUT_A_HEAD.split():
        return f"vLLM's {name} has no lm_head apart from its embedding"
    if is_tied and stem in _NEVER_TIED.split():
        return f"vLLM's {name} needs an lm_head apart from its embedding"
    return None
