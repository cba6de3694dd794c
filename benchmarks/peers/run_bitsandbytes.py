"""bitsandbytes' nf4, through transformers. Its blocks are always 64 wide."""

import task
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

args = task.arguments("nf4")
config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=args.method)
AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, device_map="cpu").save_pretrained(
    args.output
)
