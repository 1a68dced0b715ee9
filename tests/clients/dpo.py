from common import ARGUMENTS, LINES, byte_tokenizer, language_model, train_and_record
from datasets import Dataset
from trl import DPOConfig, DPOTrainer


pairs = Dataset.from_list([{"prompt": line[:10], "chosen": line[10:], "rejected": line[:9:-1]} for line in LINES])
model, reference, settings = language_model(), language_model(), DPOConfig(**ARGUMENTS)
train_and_record(DPOTrainer(model, reference, args=settings, train_dataset=pairs, processing_class=byte_tokenizer()))
