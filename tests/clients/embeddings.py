import tempfile

import torch
from common import ARGUMENTS, LINES, SIZES, byte_tokenizer, train_and_record
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    BertModel(BertConfig(**SIZES, max_position_embeddings=64)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    model = SentenceTransformer(folder)
pairs = Dataset.from_dict({"anchor": [line[:25] for line in LINES], "positive": [line[15:] for line in LINES]})
# BERT's pooler gets no gradient.
settings = SentenceTransformerTrainingArguments(**ARGUMENTS, ddp_find_unused_parameters=True)
train_and_record(SentenceTransformerTrainer(model, settings, pairs, loss=MultipleNegativesRankingLoss(model)))
