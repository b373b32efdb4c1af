"""Yavari and Furst (arXiv 2504.20033) in plain float32 PyTorch. Arguments: DATA TASKS OUT

Choices that the paper leaves open (margin, mining, metric, generator widths) match wardround's.
"""

import copy
import sys

import timm
import torch
import workload
from torch import nn
from torch.nn.functional import normalize

NOISE_WIDTH, GENERATED_COUNT, GENERATOR_STEPS, STUDENT_STEPS = 100, 16, 3, 20
MARGIN, DISTILLATION_WEIGHT, WEIGHT_DECAY = 0.2, 0.8, 1e-4
MEAN = torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN).view(3, 1, 1)
STD = torch.tensor(timm.data.IMAGENET_DEFAULT_STD).view(3, 1, 1)


def create_generator():
    return nn.Sequential(
        nn.Linear(NOISE_WIDTH, 64 * 16 * 16),
        nn.Unflatten(1, (64, 16, 16)),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.LeakyReLU(0.2),
        nn.Upsample(workload.IMAGE_SIZE // 2),
        nn.Conv2d(64, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.LeakyReLU(0.2),
        nn.Upsample(workload.IMAGE_SIZE),
        nn.Conv2d(32, 3, 3, padding=1),
        nn.Sigmoid(),
    )


def compute_distance(student_output, teacher_output):
    return (student_output - teacher_output).norm(dim=1).mean()


def compute_triplet_loss(embeddings, labels):
    """Return the mean hinge loss over the batch's violating triplets."""
    normalized = normalize(embeddings)
    distances, is_same_class = 2 - 2 * normalized @ normalized.T, labels[:, None] == labels
    is_positive = is_same_class & ~torch.eye(len(labels), dtype=torch.bool)
    hinge = (distances[:, :, None] - distances[:, None] + MARGIN).relu()
    hinge = hinge * (is_positive[:, :, None] & ~is_same_class[:, None])
    return hinge.sum() / hinge.count_nonzero().clamp_min(1)


def extract_activations(model, images):
    """Return every convolution's L2-normalised output, and the embeddings."""
    maps = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output: maps.append(normalize(output.flatten(1))))
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    ]
    embeddings = model(images)
    for hook in hooks:
        hook.remove()
    return maps, embeddings


def compute_distillation_loss(student_activations, teacher_activations):
    student_maps, student_output = student_activations
    teacher_maps, teacher_output = teacher_activations
    attention = sum(map(compute_distance, student_maps, teacher_maps))
    squares = torch.cov(student_output.T).square()
    covariance = (squares.sum() - squares.trace()) / len(squares)
    distance = compute_distance(student_output, teacher_output)
    return DISTILLATION_WEIGHT * (attention + covariance) + distance


def generate_images(generator, optimizer, student, teacher):
    noise = torch.randn(GENERATED_COUNT, NOISE_WIDTH)
    for _ in range(GENERATOR_STEPS):
        images = (generator(noise) - MEAN) / STD
        optimizer.zero_grad()
        loss = -compute_distance(student(images), teacher(images))
        loss.backward(inputs=list(generator.parameters()))
        optimizer.step()
    with torch.no_grad():
        return (generator(noise) - MEAN) / STD


def train_task(student, teacher, loader):
    optimizer = torch.optim.Adam(student.parameters(), 1e-5, weight_decay=WEIGHT_DECAY)
    generator = create_generator()
    generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, weight_decay=WEIGHT_DECAY)
    for _ in range(workload.EPOCHS):
        for step, (images, labels) in enumerate(loader):
            loss = compute_triplet_loss(student.train()(images), labels)
            if teacher is not None:
                student.eval()  # Generated images must not move batch-norm statistics.
                if step % STUDENT_STEPS == 0:
                    generated = generate_images(generator, generator_optimizer, student, teacher)
                    teacher_activations = extract_activations(teacher, generated)
                loss = loss + compute_distillation_loss(
                    extract_activations(student, generated), teacher_activations
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    student.eval()


def main(data, tasks, output_directory):
    torch.manual_seed(0)
    train, student, teacher = workload.load_images(data, "train"), workload.create_network(0), None
    means = torch.zeros(len(train.classes), student.num_features)
    for labels in workload.get_task_labels(train, tasks):
        train_task(student, teacher, workload.create_loader(train, labels, shuffle=True))
        with torch.no_grad():
            for label in labels:
                embeddings = [student(x) for x, _ in workload.create_loader(train, [label])]
                means[label] = torch.cat(embeddings).mean(dim=0)
        teacher = copy.deepcopy(student).requires_grad_(False)
    # Nearest class mean by cosine similarity, the metric of the triplet loss.
    accuracies = workload.compute_task_accuracies(
        lambda x: student(x) @ normalize(means).T, data, tasks
    )
    workload.write_results(output_directory, accuracies)


if __name__ == "__main__":
    main(*sys.argv[1:])
