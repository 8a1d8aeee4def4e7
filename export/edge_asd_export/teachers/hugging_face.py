"""Audio encoders from the transformers library: Whisper, AST and waveform encoders."""

import math
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch import Tensor, nn

from edge_asd.audio import RATE_HZ
from edge_asd.errors import EdgeAsdError
from edge_asd.models.inputs import Input
from edge_asd_export.teachers.encoder import Encoder, build_kaldi_input, limit_dynamic_range, pad_frames


class WhisperEncoder(Encoder):
    """Encodes the window without padding. Padding 10 s to Whisper's 30 s would triple the cost."""

    family = "whisper"
    max_window_s = 30.0

    def __init__(self, model: Any, extractor: Any, window_s: float) -> None:
        super().__init__()
        self.network, self.width = model.get_encoder(), model.config.d_model
        token_count = round(min(window_s, self.max_window_s) * RATE_HZ) // extractor.hop_length // 2
        self.network.config.max_source_positions, self.frame_count = token_count, 2 * token_count
        positions = self.network.embed_positions.weight[:token_count].clone()
        self.network.embed_positions = nn.Embedding.from_pretrained(positions)
        self.inputs = (
            Input(
                name="mel",
                kind="frames",
                frame_samples=extractor.n_fft,
                hop_samples=extractor.hop_length,
                n_fft=extractor.n_fft,
                padding="reflect",
                power=2,
                mels=extractor.feature_size,
                mel_style="slaney",
                log_floor=1e-10,
            ),
        )

    def encode_tokens(self, *features: Tensor) -> Tensor:
        levels = limit_dynamic_range(features[0][:, : self.frame_count] / math.log(10), 8)
        return self.network((levels.transpose(1, 2) + 4) / 4).last_hidden_state


class AstEncoder(Encoder):
    """The Audio Spectrogram Transformer."""

    family = "ast"
    has_class_token = True

    def __init__(self, model: Any, extractor: Any, window_s: float) -> None:
        super().__init__()
        self.network, config = model, model.config
        self.width, self.max_window_s = config.hidden_size, config.max_length / 100
        self.band_count = (config.num_mel_bins - config.patch_size) // config.frequency_stride + 1
        self.input_mean: float = extractor.mean if extractor.do_normalize else 0
        self.input_scale: float = 2 * extractor.std if extractor.do_normalize else 1
        self.inputs = (build_kaldi_input("symmetric_hann", mel_count=config.num_mel_bins),)

    def encode_tokens(self, *features: Tensor) -> Tensor:
        padded = pad_frames(features[0], self.network.config.max_length)
        tokens = self.network((padded - self.input_mean) / self.input_scale).last_hidden_state
        # AST returns two class tokens, which its classifier averages, then patches in frequency-major order.
        patch_count = int(tokens.shape[1]) - 2
        grid = tokens[:, 2:].reshape(-1, self.band_count, patch_count // self.band_count, self.width)
        grid = grid.transpose(1, 2)
        return torch.cat([tokens[:, :2].mean(1, keepdim=True), grid.reshape(-1, patch_count, self.width)], 1)

    def reshape_patches(self, tokens: Tensor, frame_count: int) -> Tensor:
        time_steps = math.ceil(frame_count / self.network.config.time_stride)
        return super().reshape_patches(tokens, frame_count)[:, :time_steps]


class WaveformNormalization(nn.Module):
    """Normalises each (batch, samples) waveform to zero mean and unit variance."""

    def forward(self, audio: Tensor) -> Tensor:
        centered = audio - audio.mean(1, keepdim=True)
        return centered / ((centered * centered).mean(1, keepdim=True) + 1e-7).sqrt()


class WaveformEncoder(Encoder):
    """wav2vec 2.0 and models with the same feature extractor, such as HuBERT."""

    family = "waveform"
    inputs: tuple[Input, ...] = (Input(name="waveform", kind="waveform"),)

    def __init__(self, model: Any, extractor: Any, window_s: float) -> None:
        super().__init__()
        self.network, self.width = model, model.config.hidden_size
        self.front = WaveformNormalization() if extractor.do_normalize else nn.Identity()
        # INT8 quantisation noise would mask quiet audio. The name `front` keeps these convolutions in FP32.
        model.feature_extractor = nn.Sequential(OrderedDict(front=model.feature_extractor))

    def encode_tokens(self, *features: Tensor) -> Tensor:
        return self.network(self.front(features[0])).last_hidden_state


_ENCODER_BY_EXTRACTOR = {
    "WhisperFeatureExtractor": WhisperEncoder,
    "ASTFeatureExtractor": AstEncoder,
    "Wav2Vec2FeatureExtractor": WaveformEncoder,
}


def download_model(repo_id: str) -> Path:
    """Download only the config and safetensors files of a hub model, and return their cache directory."""
    try:
        return Path(snapshot_download(repo_id, allow_patterns=["*config.json", "model*.safetensors*"]))
    except Exception as error:  # huggingface_hub propagates the exceptions of whichever HTTP library it uses.
        raise EdgeAsdError(
            f"{repo_id} is not a local file or directory, and the download from the Hugging Face hub failed "
            f"({type(error).__name__}). Check the name, or download the model and pass its directory."
        ) from error


def load_hugging_face(directory: Path, window_s: float) -> Encoder:
    transformers.logging.set_verbosity_error()  # The default level lists the unused weights of task heads.
    transformers.logging.disable_progress_bar()
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(directory, trust_remote_code=False)
        extractor_name = type(extractor).__name__
        encoder_class = _ENCODER_BY_EXTRACTOR.get(extractor_name)
        if encoder_class is None:
            raise ValueError(
                f"its feature extractor is {extractor_name}, expected that of Whisper, AST or wav2vec 2.0"
            )
        if extractor.sampling_rate != RATE_HZ:
            raise ValueError(f"its sampling_rate is {extractor.sampling_rate}, expected {RATE_HZ}")
        model, loading_info = transformers.AutoModel.from_pretrained(
            directory,
            trust_remote_code=False,
            use_safetensors=True,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        # transformers initialises missing weights randomly. Only the mask token, unused here, may be missing.
        if missing_keys := sorted(set(loading_info["missing_keys"]) - {"masked_spec_embed"}):
            raise ValueError(f"it lacks {len(missing_keys)} weights, such as {missing_keys[0]!r}")
        return encoder_class(model, extractor, window_s)
    except (AttributeError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise EdgeAsdError(f"{directory} cannot be a teacher: {str(error).splitlines()[0]}") from error
