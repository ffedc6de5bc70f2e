"""Scripts that use USB's entry points in a separate process. Usage: entry_point_scripts.py <function> <argument>..."""

import hashlib
import random
import sys
from argparse import Namespace

import numpy as np
import semilearn
import torch
import torchvision
from semilearn import BasicDataset, Trainer, get_algorithm, get_config, get_data_loader, get_net_builder
from semilearn.core.utils import IMB_ALGORITHMS, get_logger, over_write_args_from_file, send_model_cuda
from semilearn.imb_algorithms import get_imb_algorithm
from torchvision import transforms

from usb_simis.testing.toy_runs import generate_images


class StubCIFAR10:
    def __init__(self, root, train, download):
        self.data, self.targets = generate_images([12, 12, 12], seed=train, size=32)


def compute_weight_digest(model):
    content = b"".join(weight.cpu().numpy().tobytes() for weight in model.state_dict().values())
    return hashlib.sha256(content).hexdigest()


def run_worker(gpu, args):
    """Make the calls of `main_worker` in USB's train.py, and return the trained algorithm."""
    args.gpu = gpu
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    random.seed(args.seed)
    if args.distributed:
        args.rank = gpu
        torch.distributed.init_process_group("nccl", args.dist_url, world_size=args.world_size, rank=gpu)
    torchvision.datasets.CIFAR10 = StubCIFAR10
    semilearn.datasets.utils.base_dir = "."
    logger = get_logger(args.save_name, f"{args.save_dir}/{args.save_name}")
    build_algorithm = get_imb_algorithm if args.imb_algorithm else get_algorithm
    algorithm = build_algorithm(args, get_net_builder(args.net, args.net_from_name), None, logger)
    algorithm.model = send_model_cuda(args, algorithm.model)
    algorithm.ema_model = send_model_cuda(args, algorithm.ema_model, clip_batch=False)
    initial_digest = compute_weight_digest(algorithm.model)
    algorithm.train()
    assert compute_weight_digest(algorithm.model) != initial_digest
    return algorithm


def emulate_train_py(config_path):
    """Make the calls of train.py in its order. Print whether SimiS is registered, and the weight digest."""
    args = Namespace(**vars(get_config({"amp": False})))
    over_write_args_from_file(args, config_path)
    args.gpu = None if args.gpu == "None" else args.gpu
    print("simis" in IMB_ALGORITHMS, compute_weight_digest(run_worker(args.gpu, args).model))


def run_rank(gpu, args):
    """Train one rank, and save its weights and added indices to rank<gpu>.pth."""
    algorithm = run_worker(gpu, args)
    weights = [weight.detach() for weight in algorithm.model.parameters()]
    added_indices = getattr(algorithm.hooks_dict.get("SimiSHook"), "added", None)
    torch.save({"weights": weights, "added": added_indices}, f"rank{gpu}.pth")
    torch.distributed.destroy_process_group()


def spawn_two_ranks(config_path):
    args = Namespace()
    over_write_args_from_file(args, config_path)
    args.distributed, args.world_size, args.dist_url = True, 2, f"file://{config_path}.rendezvous"
    torch.multiprocessing.spawn(run_rank, (args,), nprocs=2)


def emulate_notebook(method, setting_key):
    """Make the calls of USB's custom dataset notebook, with `setting_key` set to `method`.

    Print whether the weights changed, the final size of the labeled set, and the test accuracy.
    """
    settings = {"net": "wrn_28_2", "dataset": "custom", "num_classes": 3, "batch_size": 6, setting_key: method}
    settings |= {"num_train_iter": 30, "epoch": 3, "num_eval_iter": 30, "gpu": 0, "world_size": 1, "distributed": False}
    config = get_config(settings)
    algorithm = get_algorithm(config, get_net_builder(config.net, from_name=False), tb_log=None, logger=None)
    view = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)])
    labeled, unlabeled, test = (
        BasicDataset("fixmatch", *generate_images(counts, seed, 8), 3, view, is_ulb=seed == 1, strong_transform=view)
        for seed, counts in enumerate([(18, 6, 3), (12, 12, 12), (5, 5, 5)])
    )
    loaders = [get_data_loader(config, dataset, config.batch_size, num_workers=1) for dataset in (labeled, unlabeled)]
    test_loader = get_data_loader(config, test, 16, data_sampler=None, drop_last=False, num_workers=0)
    trainer = Trainer(config, algorithm)
    initial_digest = compute_weight_digest(algorithm.model)
    trainer.fit(*loaders, test_loader)
    has_changed = compute_weight_digest(algorithm.model) != initial_digest
    print("\n", has_changed, len(labeled), trainer.evaluate(test_loader)["acc"])


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    del sys.argv[1:]  # USB's get_config parses the command line.
    globals()[function_name](*arguments)
