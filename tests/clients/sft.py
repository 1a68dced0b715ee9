from common import ARGUMENTS, LINES, byte_tokenizer, language_model, train_and_record
from datasets import Dataset
from trl import SFTConfig, SFTTrainer


dataset = Dataset.from_dict({"text": LINES})
settings = SFTConfig(**ARGUMENTS, gradient_accumulation_steps=2)
train_and_record(SFTTrainer(language_model(), settings, train_dataset=dataset, processing_class=byte_tokenizer()))
