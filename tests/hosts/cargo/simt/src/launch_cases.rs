//! Plans the launches of `launch_cases.txt`, which the Python and the C launcher are held to as well.

use cuda_core::__private::{Argument, Geometry, Packed, Plan, Program};
use cuda_core::{CudaContext, DeviceBuffer, DriverError, LaunchConfig, Matrix, MatrixMut};

fn numbers(text: &str) -> Vec<u32> {
    text.split([',', ' ']).map(|number| number.parse().unwrap()).collect()
}

/// Gives the grid and then the block, or nothing for a launch of no threads.
fn plan(name: &str, shape: &[u32], launch: &str) -> Result<Vec<u32>, DriverError> {
    let context = CudaContext::new(0)?;
    let (stream, length) = (context.default_stream(), shape.iter().product::<u32>() as usize);
    let (input, mut output) =
        (DeviceBuffer::<u32>::zeroed(&stream, length + 1)?, DeviceBuffer::<u32>::zeroed(&stream, length + 1)?);
    let (input, mut output) = (input.slice(1..), output.slice_mut(1..));
    let (name, arguments) = match name {
        "axpy" => ("axpy", vec![Argument::value(&2f32), Argument::slice(&input), Argument::slice_mut(&mut output)]),
        "reverse" => ("reverse", vec![Argument::value(&1usize), Argument::slice_mut(&mut output)]),
        "cube" => ("cube", vec![Argument::value(&shape[0]), Argument::slice_mut(&mut output)]),
        _ => {
            let (rows, columns) = (shape[0] as usize, shape[1] as usize);
            let (from, to) = (Matrix::new(&input, rows, columns), MatrixMut::new(&mut output, rows, columns));
            ("copy_matrix", vec![Argument::matrix(from), Argument::matrix_mut(to)])
        }
    };
    let geometry = if launch == "inferred" {
        Geometry::Inferred
    } else {
        let [x, y, z, width, height, depth] = numbers(launch).try_into().unwrap();
        Geometry::Checked(LaunchConfig { grid_dim: (x, y, z), block_dim: (width, height, depth), shared_mem_bytes: 0 })
    };
    let mut kernels = Program::embedded()?.iter().flat_map(|program| &program.kernels);
    let kernel = kernels.find(|kernel| kernel.name == format!("kernels::all::{name}")).unwrap();
    let mut packed = Packed::default();
    packed.fill(kernel, &arguments)?;
    let plan = Plan::of(&context, kernel, geometry, &mut packed)?;
    Ok(plan.map_or_else(Vec::new, |plan| [plan.shape.grid, plan.shape.block].concat()))
}

#[test]
fn launches_are_planned_or_refused_as_in_the_table() {
    let _turn = crate::tests::start();
    for case in include_str!("launch_cases.txt").lines().filter(|line| !line.starts_with('#')) {
        let [name, shape, launch, expected] = case.split('|').map(str::trim).collect::<Vec<_>>().try_into().unwrap();
        let outcome = plan(name, &numbers(shape), launch).map_err(|error| error.to_string());
        if let Some(reason) = expected.strip_prefix("refused: ") {
            assert!(outcome.as_ref().is_err_and(|message| message.contains(reason)), "{case}: {outcome:?}");
        } else {
            assert_eq!(outcome, Ok(if expected == "nothing" { vec![] } else { numbers(expected) }), "{case}");
        }
    }
}
