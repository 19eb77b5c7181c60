"""What to run: cases, the suite file, presmoke trees and selection."""
