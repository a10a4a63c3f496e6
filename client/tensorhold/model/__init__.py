"""What tensors, trees and versions are, and the interfaces between the layers. No I/O."""
