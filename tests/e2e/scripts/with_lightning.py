import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def on_before_optimizer_step(self, optimizer):
        print("result", self.trainer.world_size, self.layer.weight.grad[0, 0].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=2, devices=1, max_steps=1, barebones=True
)
trainer.fit(Model(), torch.utils.data.DataLoader([torch.full((4,), 1.0), torch.full((4,), 2.0)]))
