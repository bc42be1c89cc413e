"""A worker extension that also reports the memory that vLLM's worker has taken."""

from serve_app.engines.vllm.worker import InputEmbeddings


class MemoryProbe(InputEmbeddings):
    def memory_report(self):
        kv_bytes = sum(cache.numel() * cache.element_size() for cache in self.model_runner.kv_caches)
        return {
            "weight_bytes": getattr(self.model_runner, "model_memory_usage", 0) or self._cpu_weight_bytes(),
            "kv_bytes": kv_bytes,
        }

    def spoil_weights(self):
        """What a sleep without them does on a GPU. The CPU's worker ignores a sleep."""
        for weight in self.get_model().parameters():
            weight.data.fill_(0.5)

    def _cpu_weight_bytes(self):
        """The CPU build measures nothing, and moves linear layers' weights out of torch's sight."""
        network = self.get_model()
        packed = sum(
            layer.input_size * layer.output_size * layer.params_dtype.itemsize
            for layer in network.modules()
            if hasattr(layer, "input_size") and not layer.weight.numel()
        )
        return packed + sum(weight.numel() * weight.element_size() for weight in network.parameters())
